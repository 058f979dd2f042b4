"""The lock of a revoked celery-singleton or celery-once task never swallows the resume."""

from unittest.mock import Mock, patch

import pytest
from celery_singleton import Singleton
from django.db import transaction
from redis import Redis

from celery_safeguards import revoke
from celery_safeguards.tasks import revoke_scope
from celery_safeguards.testing import capture_tasks
from tests.integration.revocation import locking_tasks
from tests.integration.revocation.locking_tasks import BY_LIBRARY, schedule
from tests.integration.revocation.running import drain

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[locking_tasks])]


@pytest.mark.parametrize("library", BY_LIBRARY)
def test_a_resume_runs_once_wherever_its_revoked_twin_is(site, library):
    once = {"backend": "celery_once.backends.Redis", "settings": {"url": site.broker.redis.url}}
    site.options = site.options.but(celery={"ONCE": once})

    def locks():
        with Redis.from_url(site.broker.redis.url) as redis:
            return redis.keys("SINGLETONLOCK_*") + redis.keys("qo_*")

    def call(campaign_id):
        BY_LIBRARY[library].delay(campaign_id)

    @site.run
    def _():
        call("skipped")
        revoke("campaign:skipped")

        for _ in range(2):
            call("queued")
            revoke("campaign:queued")
        call("queued")
        call("queued")  # A true duplicate.

        call("one transaction")
        with transaction.atomic():
            revoke("campaign:one transaction")
            call("one transaction")
        call("one transaction")

        revoke("campaign:rolled back")
        with transaction.atomic():
            call("rolled back")
            transaction.set_rollback(True)
        call("rolled back")

        revoke("campaign:swept")
        call("swept")
        assert revoke_scope("campaign:swept", created_before=None) == 1

    site.start_worker()
    assert drain(site) == ["queued", "one transaction", "rolled back"]
    assert locks() == []

    with site.hold("midway") as gate:
        site.run(call, "running")
        gate.wait_for_arrival()
        site.run(revoke, "campaign:running")
        site.run(call, "running")
    assert drain(site)[3:] == ["running"]

    with site.hold("scheduled") as scheduled:
        with site.hold("schedule") as gate:
            site.run(lambda: schedule.delay("inherited", library))
            gate.wait_for_arrival()
            site.run(revoke, "campaign:inherited")
        scheduled.wait_for_arrival()
        site.run(call, "inherited")
    site.run(call, "skipped")
    assert drain(site)[4:] == ["inherited", "skipped"]
    assert locks() == []


def test_a_lock_lets_a_retry_through_and_is_freed_by_its_own_task_alone(site):
    once = {"backend": "celery_once.backends.Redis", "settings": {"url": site.broker.redis.url}}
    site.options = site.options.but(celery={"ONCE": once})
    site.start_worker()

    def call(**options):
        return locking_tasks.unlocks_and_skips.apply_async(**options).id

    with site.hold("unlocked") as gate:
        site.run(lambda: locking_tasks.retried.delay().id)
        site.run(call)
        gate.wait_for_arrival()
        assert site.run(lambda: call(queue="nobody"))

    @site.run
    def after_expired():
        expiring = BY_LIBRARY["singleton"].si(1).set(expires=-1)
        return (expiring | schedule.si(1, "once")).delay().id

    site.client.wait_for_state(after_expired, "REVOKED")
    assert site.run(call) is None
    site.run(lambda: BY_LIBRARY["singleton"].delay(1).id)
    assert drain(site, generations=2) == ["retry", 1]


@pytest.mark.deployment(app_options={"task_cls": "celery_singleton:Singleton"})
def test_a_lock_that_comes_from_the_apps_task_class_does_not_swallow_a_resume(site):
    @site.run
    def ids():
        paused = schedule.delay(1, "singleton")
        revoke("campaign:1")
        return paused.id, schedule.delay(1, "singleton").id, schedule.delay(1, "singleton").id

    paused, resumed, duplicate = ids
    assert paused != resumed == duplicate


def test_a_test_that_may_not_use_the_database_can_still_call_a_locking_task():
    backend = Mock(**{"lock.return_value": True})
    with patch.object(Singleton, "singleton_backend", backend), capture_tasks() as captured:
        BY_LIBRARY["singleton"].delay(1)
    captured.assert_enqueued("singleton", 1)
