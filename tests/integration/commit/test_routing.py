"""Routes that do not end at one plain queue."""

import time

import pytest
from celery import VERSION
from kombu import Exchange, Queue

from tests.integration.commit import tasks
from tests.integration.commit.helpers import commit_call, left_to_the_relay, rows
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


@pytest.mark.deployment(tasks=[tasks, "tests.integration.commit.broadcasting"])
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_broadcast_reaches_every_worker(site, broker):
    for _ in range(2):
        site.start_worker(pool="solo", queues=["everyone"])

    # A broadcast reaches only those who listen, and a worker subscribes just after it is ready.
    def reaches_both():
        site.run(lambda: tasks.job.apply_async(["early"], queue="everyone"))
        return len(set(site.ledger.values("ran", "process"))) == 2

    wait_until(reaches_both)

    @site.run
    def _():
        commit_call(tasks.job, "direct", queue="everyone")
        with left_to_the_relay():
            commit_call(tasks.job, "relayed", queue="everyone")

    for value in ("direct", "relayed"):
        entries = site.ledger.wait_for("ran", 2, value=value)
        assert len({entry.process for entry in entries}) == len(entries) == 2


@pytest.mark.deployment(
    broker="quorum",
    safeguards={"HOLD_AFTER": 1},
    celery={
        "task_queues": [
            Queue(
                "celery",
                Exchange("tasks", "topic"),
                "celery",
                queue_arguments={"x-queue-type": "quorum"},
            )
        ]
    },
)
def test_rabbitmq_delays_a_message_itself(site):
    site.start_worker()
    wait_until(lambda: site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat"))
    called_at = time.time()
    site.run(lambda: commit_call(tasks.job, "delayed", countdown=3))
    assert rows(site) == []
    assert site.ledger.wait_for("ran")[0].time >= called_at + 3


# Celery has had delayed delivery since 5.5.
test_rabbitmq_delays_a_message_itself.__test__ = VERSION >= (5, 5)
