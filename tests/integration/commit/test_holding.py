"""HOLD_AFTER: far-off tasks wait in the table."""

import time

import pytest
from kombu import Exchange, Queue

from celery_safeguards import immediately
from tests.integration.commit import tasks
from tests.integration.commit.helpers import all_that_ran, commit_call, queued, rolled_back, rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards={"HOLD_AFTER": 1})


def start_relay(site, **options):
    site.start_worker(**options)
    wait_until(lambda: site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat"))


@pytest.mark.deployment(celery={"broker_transport_options": {"visibility_timeout": 4}})
def test_far_off_tasks_wait_in_the_table_and_run_once_on_time(site):
    start_relay(site)

    @site.run
    def due():
        due = time.time() + 10
        for number in range(10):
            commit_call(tasks.job, number, countdown=10)
            tasks.scoped.apply_async([number + 10], countdown=10)
        return due

    assert rows(site) == ["held"] * 20
    assert site.broker.server.client().hlen("unacked") == 0
    times = [entry.time for entry in site.ledger.wait_for("ran", 20)]
    assert due <= min(times) <= max(times) < due + 20
    assert all_that_ran(site) == list(range(20))


def test_what_is_never_held(site):
    site.run(lambda: commit_call(tasks.job, "no relay is alive", countdown=600))
    assert (queued(site), rows(site)) == (["no relay is alive"], [])
    start_relay(site, queues=["retries"])

    @site.run
    def _():
        commit_call(tasks.job, "soon", countdown=0.5)
        commit_call(tasks.fleeting, "not durable", countdown=600)
        commit_call(tasks.plain, "undecorated", countdown=600)
        commit_call(tasks.job, "delayed by SQS", countdown=600, DelaySeconds=600)
        delayed = Queue("celery", Exchange("celery_delayed_27", "topic"), "key")
        commit_call(tasks.job, "delayed by RabbitMQ", countdown=600, queue=delayed)
        with rolled_back(), immediately():
            tasks.job.apply_async(["immediate"], countdown=600)

    assert (len(queued(site)), rows(site)) == (6, [])

    # The retry raises, which rolls back the transaction that a row of it would be in.
    retried = site.run(lambda: tasks.retrying.apply_async([3], queue="retries"))
    site.client.wait_for_state(retried, "RETRY")
    assert rows(site) == []
    site.client.wait_for_state(retried, "SUCCESS")
