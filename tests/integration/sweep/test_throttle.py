"""A run of sweeps over a long backlog must leave the workers time for it."""

import pytest
from django.db import transaction

from celery_safeguards import now
from celery_safeguards.revocation.sweep.lists import LEASE_SECONDS
from celery_safeguards.revocation.sweep.queues import SHORT_BACKLOG
from celery_safeguards.tasks import revoke_scope
from tests.integration.sweep import tasks
from tests.integration.sweep.helpers import SIDE_QUEUE

pytestmark = pytest.mark.deployment(tasks=[tasks], celery=SIDE_QUEUE)


def test_one_sweep_at_a_time_reads_a_long_backlog(site):
    site.client.send_task("tests.integration.sweep.tasks.gated", 0, "gate", queue="side")

    @site.run
    def _():
        with transaction.atomic():
            for campaign in [1, 2, 2, 3] + [9] * SHORT_BACKLOG:
                tasks.routed.delay(campaign)

    gate = site.hold("judging")
    site.start_worker(concurrency=2)
    first = site.run(lambda: revoke_scope.delay("campaign:1", created_before=None))
    gate.wait_for_arrival()

    second = site.run(lambda: revoke_scope.delay("campaign:2", created_before=now()))
    site.client.wait_for_state(second, "RETRY")
    arguments = (["campaign:3"], {"created_before": None})
    last_try = site.run(lambda: revoke_scope.apply_async(*arguments, retries=30))
    assert site.client.wait_for_state(last_try, "SUCCESS") == 0
    site.run(lambda: tasks.send.delay(9, "other work"))
    site.ledger.wait_for("sent")

    gate.release()
    assert site.client.wait_for_state(first, "SUCCESS") == 1
    assert site.client.wait_for_state(second, "SUCCESS", timeout=90) == 2
    assert site.client.queue_length("side") == SHORT_BACKLOG + 2


def test_the_lock_of_a_dead_sweep_holds_up_no_worker(site):
    site.run(lambda: tasks.routed.delay(1))
    site.start_worker()
    redis, lock = site.broker.redis.client(), "_safeguards.sweeping.side"
    redis.set(lock, "dead", ex=LEASE_SECONDS)
    sweep = site.run(lambda: revoke_scope.delay("campaign:1", created_before=None))
    site.client.wait_for_state(sweep, "RETRY")
    redis.delete(lock)
    assert site.client.wait_for_state(sweep, "SUCCESS") == 1
