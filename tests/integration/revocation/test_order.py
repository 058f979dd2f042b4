"""Which tasks a cutoff covers: in program order, and across transactions."""

import sys
import time
from datetime import timedelta

import pytest
from celery import chain, chord
from django.db import connection, transaction

from celery_safeguards import now, revoke
from celery_safeguards.db import sql
from celery_safeguards.revocation import revoking
from celery_safeguards.tasks import revoke_scope
from tests.integration.revocation import tasks
from tests.integration.revocation.running import drain
from tests.integration.revocation.tasks import send
from tests.project.models import Item
from tests.project.probes import pause_at

pytestmark = pytest.mark.deployment(tasks=[tasks])

ROUNDS = 25


def skew_clock(seconds):
    """Put this process's wall clock off, wherever it has been imported."""
    real, real_ns = time.time, time.time_ns
    skewed = {real: lambda: real() + seconds, real_ns: lambda: real_ns() + seconds * 10**9}
    for module in list(sys.modules.values()):
        for name in ("time", "time_ns"):
            if (clock := getattr(module, "__dict__", {}).get(name)) in (real, real_ns):
                setattr(module, name, skewed[clock])


@pytest.mark.parametrize("database", ["postgres", "mysql", "sqlite"])
def test_program_order_decides_with_no_pause_between_the_calls(site, database):
    @site.run
    def _():
        def around_a_revocation(campaign_id):
            send.delay(campaign_id, "wrong")
            revoke(f"campaign:{campaign_id}")
            send.delay(campaign_id, campaign_id)

        for number in range(ROUNDS):
            around_a_revocation(number)
            transaction.atomic(around_a_revocation)(ROUNDS + number)

        with transaction.atomic():
            send.delay("dated", "wrong")
            cutoff = now()
            send.delay("dated", "after the cutoff, before the revocation")
            revoke("campaign:dated", created_before=cutoff)

        with transaction.atomic():
            send.delay("undone", "before a revocation that a savepoint undid")
            with transaction.atomic():
                revoke("campaign:undone")
                transaction.set_rollback(True)

        send.delay("rolled back", "before a revocation that rolled back")
        with transaction.atomic():
            revoke("campaign:rolled back")
            transaction.set_rollback(True)

        early = now()
        send.delay("late", "wrong")
        cutoff = revoke("campaign:late")
        send.delay("late", "between a revocation and its repeat")
        assert revoke("campaign:late", created_before=cutoff) == cutoff
        revoke("campaign:late", created_before=early)

        scopes = [
            "aB",
            "ab",
            "ab ",
            "áb",
            "\uff41b",
            "кампания",
            "Кампания",
            "🙂",
            "🙁",
            "%s'\\",
            "x" * 500,
        ]
        for scope in scopes:
            tasks.send_in.delay(scope, scope)
        revoke("ab", "кампания", "🙂", "%s'\\", "x" * 500)

    site.start_worker()
    assert drain(site) == [
        *(number + offset for number in range(ROUNDS) for offset in (0, ROUNDS)),
        "after the cutoff, before the revocation",
        "before a revocation that a savepoint undid",
        "before a revocation that rolled back",
        "between a revocation and its repeat",
        *("aB", "ab ", "áb", "\uff41b", "Кампания", "🙁"),
    ]


def test_program_order_holds_for_every_way_of_enqueueing_in_a_transaction(site):
    @site.run
    def _():
        def enqueue(name):
            send.delay_on_commit(1, name)
            chain(tasks.plain.si(), send.si(1, name)).delay()
            chain(tasks.plain.si(), tasks.send_after.s(1, name)).delay()
            chain(tasks.plain.si(1), send.s(name)).delay()  # Its scope is the first step's result.
            chord([tasks.plain.si(), tasks.plain.si()], send.si(1, name)).delay()
            tasks.plain.apply_async(link=send.si(1, name))

        with transaction.atomic():
            enqueue("before")
            chain(tasks.plain.si(2), send.s("another scope")).delay()
            revoke("campaign:1")
            enqueue("after")

    site.start_worker()
    assert sorted(drain(site, generations=2)) == ["after"] * 6 + ["another scope"]


def test_a_slow_answer_from_the_clock_does_not_make_a_task_older(site):
    @site.run
    def _():
        def slow_clock(database):
            instant = sql.clock(database)
            time.sleep(0.5)
            return instant

        with transaction.atomic():
            cutoff = now()
            send.delay(1, "after the cutoff")
            revoking.sql = type("SlowSql", (), {"clock": slow_clock})
            revoke("campaign:1", created_before=cutoff)

    site.start_worker()
    assert drain(site) == ["after the cutoff"]


@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_hosts_five_minutes_apart_agree(site, database):
    ahead, behind = site.producer, site.start_producer()
    ahead.run(skew_clock, 150)
    behind.run(skew_clock, -150)
    assert ahead.run(lambda: time.time()) - behind.run(lambda: time.time()) > 270
    if database == "mysql":
        behind.run(lambda: connection.cursor().execute("SET time_zone = '-08:00'"))

    for number, (sender, revoker) in enumerate([(ahead, behind), (behind, ahead)]):
        sender.run(lambda number: send.delay(number, "wrong"), number)
        cutoff = revoker.run(lambda number: revoke(f"campaign:{number}"), number)
        assert abs(cutoff.timestamp() - time.time()) < 30
        sender.run(lambda number: send.delay(number, number), number)

    site.start_worker()
    assert drain(site) == [0, 1]


@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_the_last_transaction_to_commit_wins(site, database):
    other = site.start_producer()
    site.run(lambda: Item.objects.create(pk=1).pk)

    def resume(campaign_id):
        with transaction.atomic():
            send.delay(campaign_id, f"resume {campaign_id}")
            pause_at("resume")
            Item.objects.update(state="running")

    def pause(campaign_id):
        with transaction.atomic():
            pause_at("pause")
            Item.objects.update(state="paused")
            revoke(f"campaign:{campaign_id}")

    with site.hold("resume") as gate:
        other.begin(resume, 1)
        gate.wait_for_arrival()
        site.run(pause, 1)
    other.result()

    with site.hold("pause") as gate:
        other.begin(pause, 2)
        gate.wait_for_arrival()
        site.run(resume, 2)
    other.result()

    site.start_worker()
    assert drain(site) == ["resume 1"]


@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_revocations_in_opposite_orders_do_not_deadlock(site, database):
    producers = [site.producer, site.start_producer()]
    scopes = [f"campaign:{number}" for number in range(1500)]

    def revoke_in_two_calls(scopes):
        with transaction.atomic():
            revoke(*scopes[:750])
            pause_at("holding the first half")
            cutoff = revoke(*scopes[750:])
            pause_at("about to commit")
        for _ in range(5):
            cutoff = revoke(*scopes)
        return cutoff

    first, second = site.hold("holding the first half"), site.hold("about to commit")
    producers[0].begin(revoke_in_two_calls, scopes)
    producers[1].begin(revoke_in_two_calls, scopes[::-1])
    for gate in (first, second):
        gate.wait_for_arrival(2)
        gate.release()
    latest = max(producer.result() for producer in producers)

    assert site.database.execute(
        "SELECT cutoff, COUNT(*) FROM celery_safeguards_revocation GROUP BY cutoff"
    )[0] == (round(latest.timestamp() * 1e6), len(scopes))


def test_revoke_scope_records_its_cutoff_when_enqueued_and_again_when_it_runs(site):
    @site.run
    def _():
        send.delay(1, "wrong")
        revoke_scope.apply_async(["campaign:1"], {"created_before": now()}, queue="backlogged")
        send.delay(1, "resumed")

        send.delay(2, "before a revoke_scope that rolled back")
        with transaction.atomic():
            revoke_scope.delay("campaign:2", created_before=None)
            transaction.set_rollback(True)

        with pytest.raises(ValueError, match="ahead"):
            revoke_scope.delay("campaign:2", created_before=now() + timedelta(hours=1))
        with pytest.raises(TypeError, match="created_before"):
            revoke_scope.delay("campaign:2")

    # From a producer without the plugin, so that only its run can record it.
    site.client.app.send_task(revoke_scope.name, ["campaign:3"], {"created_before": None})
    site.run(lambda: revoke_scope.delay("campaign:4", created_before=None))
    site.run(lambda: [send.delay(number, "wrong") for number in (3, 4)])

    site.start_worker()
    assert drain(site) == ["resumed", "before a revoke_scope that rolled back"]
    assert site.client.queue_length("backlogged") == 1


def test_unstamped_messages_run_under_a_dated_cutoff_and_are_skipped_under_none(site):
    for campaign in ("paused", "cancelled", "cancelled, then paused"):
        site.client.send_task(send.name, campaign, campaign)
        site.client.app.send_task(send.name, kwargs={"campaign_id": campaign, "name": campaign})
    site.client.send_task(tasks.send_in.name, "", "arguments that make no scope")

    @site.run
    def _():
        revoke("campaign:cancelled", "campaign:cancelled, then paused", created_before=None)
        revoke("campaign:paused", "campaign:cancelled, then paused")
        send.delay("cancelled", "stamped after the cancel")

    worker = site.start_worker()
    assert drain(site) == [
        "paused",
        "paused",
        "arguments that make no scope",
        "stamped after the cancel",
    ]
    worker.wait_for_log("it has no stamp, and scope 'campaign:cancelled' was revoked", count=2)
    worker.wait_for_log("only the scopes that it was sent with")


def test_apps_that_share_a_database_do_not_share_scopes(site):
    site.run(lambda: send.delay(1, "ours"))
    site.start_producer(safeguards={"NAMESPACE": "theirs"}).run(revoke, "campaign:1")
    site.start_worker()
    assert drain(site) == ["ours"]
