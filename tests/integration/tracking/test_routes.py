"""A task stays tracked whichever way the broker routes it."""

import time

import pytest
from kombu import Exchange, Queue

from celery_safeguards import pending
from celery_safeguards.relay import rabbitmq
from tests.integration.commit.helpers import left_to_the_relay, relay_until_idle, take_all
from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import (
    HASTY,
    TABLE,
    column,
    send,
    started,
    states,
    wait_for_states,
    wait_until_held,
    wait_until_observed,
)
from tests.project import app
from tests.support.operations import safeguards
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], broker="rabbitmq")

JOBS, NEWS = Exchange("jobs", "topic"), Exchange("news", "fanout")
ONE_ONLY = {"x-max-length": 1, "x-overflow": "reject-publish"}
ON_QUORUM = {
    "task_queues": [Queue("celery", JOBS, "key", queue_arguments={"x-queue-type": "quorum"})]
}


@pytest.mark.deployment(
    celery={"task_queues": [Queue("celery", JOBS, "key", queue_arguments=ONE_ONLY)]}
)
def test_a_task_that_was_nacked_is_pending_and_has_its_row_once_it_is_taken(site):
    _, nacked = send(site, "scoped", 7, 7)
    wait_for_states(site, queued=1, waiting=1)
    assert site.run(lambda: pending("job:7")) == 2
    take_all(site.client.app)
    wait_until(lambda: site.run(relay_until_idle) or "waiting" not in states(site))
    assert (column(site, "state", nacked), site.run(lambda: pending("job:7"))) == ("queued", 2)


@pytest.mark.deployment(broker="quorum", celery=ON_QUORUM)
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
    site.start_worker(pool="solo", tasks=HASTY)
    wait_for_states(site, succeeded=1, queued=1, failed=1)
    assert "gone from its queue" in column(site, "reason", lost)


@pytest.mark.deployment(broker="quorum", celery=ON_QUORUM)
def test_a_native_delay_that_is_over_does_not_begin_again_when_it_is_sent(site):
    site.start_worker(pool="solo").stop()

    @site.run
    def _():
        with left_to_the_relay():
            tasks.plain.apply_async(["late"], countdown=3600)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(rabbitmq, "time", lambda: time.time() + 3700)
            relay_until_idle()

    wait_until(lambda: site.client.queue_length() == 1)


BY_KEY = [
    Queue("celery"),
    Queue("video", Exchange("media", "direct"), "media.video"),
    Queue("feeds", JOBS, "feed.#"),
]


@pytest.mark.deployment(broker="redis", backend="sqlite", celery={"task_queues": BY_KEY})
def test_a_route_by_key_is_followed_to_its_queue_and_outlives_a_flush(site):
    worker = site.start_worker(queues=["celery", "video", "feeds"], pool="solo")
    site.run(
        lambda: tasks.retries.apply_async([1, 300], queue="feeds", routing_key="feed.import").id
    )
    wait_until_held(site, 1)
    wait_until_observed(site, "served")
    worker.stop()
    send(site, "plain", "by key", exchange="media", routing_key="media.video")
    send(site, "plain", "wildcard", queue="feeds", routing_key="feed.import")
    queued = f"SELECT queue FROM {TABLE} WHERE state = 'queued' ORDER BY queue"
    assert site.database.execute(queued) == [("feeds",), ("feeds",), ("video",)]
    site.broker.redis.client().flushall()
    worker.start()
    wait_for_states(site, succeeded=2, queued=1)
    wait_until_held(site, 1)


@pytest.mark.deployment(broker="redis", celery={"task_queues": [Queue("celery", NEWS)]})
def test_on_redis_a_fanout_is_a_broadcast_and_has_no_row_to_miss(site):
    send(site, "plain", "news")
    assert states(site) == {}


@pytest.mark.deployment(broker="sqs", celery={"task_default_queue": "jobs.fifo"})
def test_a_replay_on_a_fifo_queue_is_no_duplicate_of_itself(site):
    [task_id] = send(site, "plain", 1, MessageGroupId="g", MessageDeduplicationId="order-1")
    wait_for_states(site, queued=1)
    site.database.execute(f"UPDATE {TABLE} SET state = 'failed', pinned = TRUE")
    site.run(lambda: safeguards("replay", task_id) and relay_until_idle())
    assert site.client.queue_length("jobs.fifo") == 2


@pytest.mark.deployment(celery={"task_queues": [Queue("celery", NEWS), Queue("other", NEWS)]})
def test_a_revoked_id_stops_the_copy_in_each_queue(site):
    site.start_worker(queues=["celery", "other"], pool="solo").stop()
    [task_id] = send(site, "plain", "revoked")
    site.run(lambda: app.control.revoke(task_id) and None)
    site.start_worker(queues=["celery", "other"], pool="solo")
    wait_for_states(site, revoked=2)
    assert started(site) == []
