"""A task stays tracked when RabbitMQ's exchanges carry it."""

import pytest
from kombu import Exchange, Queue

from celery_safeguards import pending
from tests.integration.commit.helpers import relay_until_idle, take_all
from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import (
    TABLE,
    column,
    send,
    started,
    states,
    wait_for_states,
    wait_until_observed,
)
from tests.project import app
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], broker="rabbitmq")

JOBS, NEWS = Exchange("jobs", "topic"), Exchange("news", "fanout")
ONE_ONLY = {"x-max-length": 1, "x-overflow": "reject-publish"}
QUORUM = {"x-queue-type": "quorum"}


@pytest.mark.deployment(
    celery={"task_queues": [Queue("celery", JOBS, "key", queue_arguments=ONE_ONLY)]}
)
def test_a_task_that_was_nacked_is_pending_and_has_its_row_once_it_is_taken(site):
    _, nacked = send(site, "scoped", 7, 7)
    assert states(site) == {"queued": 1, "waiting": 1}
    assert site.run(lambda: pending("job:7")) == 2
    take_all(site.client.app)
    wait_until(lambda: site.run(relay_until_idle) or "waiting" not in states(site))
    assert (column(site, "state", nacked), site.run(lambda: pending("job:7"))) == ("queued", 2)


@pytest.mark.deployment(
    broker="quorum", celery={"task_queues": [Queue("celery", JOBS, "key", queue_arguments=QUORUM)]}
)
def test_a_native_delay_is_waited_for_and_a_loss_after_it_is_reported(site):
    worker = site.start_worker(pool="solo")
    wait_until_observed(site, "served")
    send(site, "plain", "runs", countdown=1)
    wait_for_states(site, succeeded=1)
    worker.stop()
    [far] = send(site, "plain", "far", countdown=3600)
    [lost] = send(site, "plain", "lost", countdown=1)
    assert column(site, "queue", far) == "celery"
    wait_until(lambda: site.client.queue_length() == 1)
    with site.client.app.connection_for_write() as connection:
        connection.default_channel.queue_purge("celery")
    worker.start()
    wait_until(lambda: column(site, "reason", lost) == column(site, "reason", far) != "")
    site.database.execute(f"UPDATE {TABLE} SET aged_from = aged_from - 60e6")
    wait_for_states(site, succeeded=1, queued=1, failed=1)
    assert "gone from its queue" in column(site, "reason", lost)


@pytest.mark.deployment(celery={"task_queues": [Queue("celery", NEWS), Queue("other", NEWS)]})
def test_a_revoked_id_stops_the_copy_in_each_queue(site):
    site.start_worker(queues=["celery", "other"], pool="solo").stop()
    [task_id] = send(site, "plain", "revoked")
    site.run(lambda: app.control.revoke(task_id) and None)
    site.start_worker(queues=["celery", "other"], pool="solo")
    wait_for_states(site, revoked=2)
    assert started(site) == []
