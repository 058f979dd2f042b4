"""`forever`, scopes that a release adds, `Skip`, and Celery's own `revoke`."""

import pytest
from celery import chain
from celery.result import AsyncResult
from django.db import transaction

from celery_safeguards import pause, revoke
from celery_safeguards.relay import records
from tests.integration.pausing import tasks
from tests.integration.tracking.helpers import TABLE, column, drain, wait_for_states
from tests.project.models import Item
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


def test_forever_also_skips_what_is_sent_later(site):
    @site.run
    def ids():
        revoke("campaign:1", forever=True)
        revoke("campaign:1")
        tasks.send.delay(2, "another")
        return [tasks.send.delay(1, "later").id, tasks.untracked.delay(1, "untracked").id]

    ids.append(site.client.send_task("pausing.send", 1, "unstamped"))
    site.manage("safeguards", "prune", "--older-than", "0s", "--no-input")
    site.start_worker()
    for task_id in ids:
        site.client.wait_for_state(task_id, "REVOKED")
    assert site.ledger.values("sent") == ["another"]
    wait_for_states(site, succeeded=1, revoked=1)
    assert column(site, "reason", ids[0]) == "scope 'campaign:1' was revoked forever"


def test_a_scope_that_a_release_adds_covers_what_is_queued(site):
    old = site.start_producer(release="old")

    def queue(customer):
        return [tasks.rescoped.delay(1, customer).id, tasks.newly_scoped.delay(customer).id]

    old.run(queue, 77), old.run(queue, 78)
    wait_for_states(site, queued=4)
    site.run(lambda: (revoke("customer:77"), pause("customer:78")))
    old.run(queue, 77)
    site.start_worker()
    wait_for_states(site, revoked=2, paused=2, succeeded=2)
    assert site.ledger.values("sent") == [77, 77]
    warned = site.manage("safeguards", "replay", "--skipped-by=customer:77", "--dry-run").stderr
    assert "2 messages will be skipped" in warned


def test_a_message_too_large_to_keep_is_not_replayed_over_the_brokers_copy(site):
    task_id = site.run(lambda: tasks.other.delay("x" * 300_000))
    wait_for_states(site, queued=1)
    refused = site.manage("safeguards", "replay", task_id, check=False)
    assert "its arguments were not kept" in refused.stderr
    site.start_worker(pool="solo")
    wait_for_states(site, succeeded=1)


@pytest.mark.corner
def test_skip_ends_a_task_as_a_cutoff_does(site):
    worker = site.start_worker()

    @site.run
    def ids():
        last = chain(tasks.guarded.si(-1), tasks.other.si("next step")).delay()
        mapped = tasks.undecorated_guard.map([-2, 3]).delay()
        return last.parent.id, last.id, tasks.undecorated_guard.delay().id, mapped.id

    for task_id in ids[:3]:
        site.client.wait_for_state(task_id, "REVOKED")
    site.client.wait_for_state(ids[3], "SUCCESS")
    assert site.client.app.AsyncResult(ids[3]).result == [None, 3]
    wait_for_states(site, revoked=1)
    assert column(site, "reason", ids[0]) == "the campaign is gone"
    assert site.ledger.values("guarded") == [-1] and not site.ledger.values("sent")
    assert f"Skipped task pausing.guarded[{ids[0]}]: the campaign is gone." in worker.logs()


@pytest.mark.parametrize(("broker", "database"), [("redis", "mysql"), ("sqs", "postgres")])
def test_celerys_own_revoke_holds_with_no_worker_up(site, broker, database):
    @site.run
    def ids():
        with transaction.atomic():
            uncommitted = tasks.other.delay("uncommitted")
            uncommitted.revoke()
            # Only the commit is left to note it, once the write has been repeated.
            wait_until(lambda: not records.of("default")._has_work)
        queued, far_off = (
            tasks.other.delay("queued"),
            tasks.other.apply_async(["held"], countdown=9000),
        )
        tasks.other.delay("spared")
        queued.revoke()
        AsyncResult(far_off.id).revoke()
        return uncommitted, queued, far_off

    site.start_worker(celery={"worker_enable_remote_control": False})
    for task_id in ids:
        site.client.wait_for_state(task_id, "REVOKED")

    @site.run
    def _():
        pause("campaign:1")
        tasks.send.apply_async([1, "paused"], task_id="paused")
        tasks.other.apply_async(["held"], task_id="held", countdown=9000)

    wait_for_states(site, revoked=3, succeeded=1, held=1, paused=1)
    site.run(lambda: tasks.other.app.control.revoke(["held", "paused"]))
    wait_for_states(site, revoked=5, succeeded=1)
    assert site.ledger.values("sent") == ["spared"]


@pytest.mark.deployment(database="sqlite")
def test_celerys_own_revoke_outlasts_the_callers_lock_and_the_senders_delay(site):
    earlier = site.run(lambda: [tasks.other.delay(n).id for n in range(3)])
    wait_for_states(site, queued=3)

    @site.run
    def _():
        with transaction.atomic():
            Item.objects.create()
            for task_id in [*earlier, "early"]:
                AsyncResult(task_id).revoke()
        tasks.other.apply_async(["early"], task_id="early")

    flagged = f"SELECT COUNT(*) FROM {TABLE} WHERE is_revoked"
    wait_until(lambda: site.database.execute(flagged) == [(4,)], "four revoked rows")


@pytest.mark.corner
def test_celerys_own_revoke_covers_the_retry_of_a_running_task(site):
    site.start_worker(celery={"worker_enable_remote_control": False})
    with site.hold("retry") as gate:
        task_id = site.run(lambda: tasks.retries.delay(1))
        gate.wait_for_arrival()
        site.run(lambda: AsyncResult(task_id).revoke())
    wait_until(lambda: site.client.state(task_id) == "REVOKED")
    drain(site)
    assert site.ledger.values("tried") == [0]
