"""Relays share the table with producers and with each other."""

import json
import signal
import time

import pytest
from django.db import transaction

from celery_safeguards import lifecycle, signals
from celery_safeguards.db import sql
from celery_safeguards.db.rows import FORMAT
from celery_safeguards.relay import publisher
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    TABLE,
    all_that_ran,
    commit_call,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rows,
)
from tests.project.probes import pause_at
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards={"RELAY_AFTER": 0})


def leave_behind(values, **options):
    with left_to_the_relay(), transaction.atomic():
        return [tasks.job.apply_async([value], **options) for value in values]


@pytest.mark.parametrize("database", ["postgres", "mysql", "sqlite"])
def test_producers_and_relays_that_race_send_each_task_once(site, database):
    relays = [site.start_producer(), site.start_producer()]

    def after_a_slow_callback():
        with transaction.atomic():
            transaction.on_commit(lambda: pause_at("callback"))
            tasks.job.delay("overtaken")

    with site.hold("callback") as gate:
        site.producer.begin(after_a_slow_callback)
        gate.wait_for_arrival()
        relays[0].run(relay_until_idle)
    site.producer.result()
    assert queued(site) == ["overtaken"]

    def in_slow_batches():
        sql.BATCH_ROWS = 10
        stock = publisher.Publisher.send
        publisher.Publisher.send = lambda *args: pause_at("publish") or stock(*args)
        with transaction.atomic():
            for number in range(30):
                tasks.job.delay(number)

    with site.hold("publish") as gate:
        site.producer.begin(in_slow_batches)
        gate.wait_for_arrival()
        relays[0].run(relay_until_idle)
    site.producer.result()
    assert queued(site) == [*range(10, 30), *range(10)]

    def having_seen_the_same_rows():
        stock = lifecycle._lease
        lifecycle._lease = lambda *args: pause_at("claim") or stock(*args)
        relay_until_idle()

    site.run(leave_behind, range(200))
    with site.hold("claim") as gate:
        for relay in relays:
            relay.begin(having_seen_the_same_rows)
        gate.wait_for_arrival(2)
    for relay in relays:
        relay.result()
    assert (sorted(queued(site)), rows(site)) == (list(range(200)), [])


def test_workers_relay_a_busy_producers_rows_with_no_duplicate(site):
    for _ in range(3):
        site.start_worker(pool="solo", queues=["elsewhere"])

    @site.run
    def _():
        for first in range(0, 600, 50):
            with transaction.atomic():
                transaction.on_commit(lambda: time.sleep(0.1))
                for number in range(first, first + 50):
                    tasks.job.delay(number)

    wait_until(lambda: rows(site) == [])
    assert sorted(queued(site)) == list(range(600))


@pytest.mark.deployment(safeguards={"RELAY_AFTER": 5.5})
def test_a_publisher_that_is_frozen_past_its_lease_does_not_rely_on_it(site):
    def with_a_pause_before_publishing():
        stock = publisher.Publisher.send
        publisher.Publisher.send = lambda *args: pause_at("publish") or stock(*args)
        commit_call(tasks.job, "once")

    relay = site.start_producer()
    with site.hold("publish") as gate:
        site.producer.begin(with_a_pause_before_publishing)
        gate.wait_for_arrival()
        site.producer.send_signal(signal.SIGSTOP)
        wait_until(lambda: relay.run(relay_until_idle) or rows(site) == [])
    site.producer.send_signal(signal.SIGCONT)
    site.producer.result()
    site.run(lambda: tasks.job.delay("later"))
    wait_until(lambda: site.run(relay_until_idle) or rows(site) == [])
    assert queued(site) == ["once", "later"]


@pytest.mark.deployment(safeguards={"MAX_REQUEUES": 2, "REQUEUE_DELAY": 0.5})
def test_bad_rows_are_retried_then_kept_and_block_no_other(site):
    site.broker.server.client().set("not a list", "")
    [unsendable] = site.run(leave_behind, ["unsendable"], queue="not a list")
    bad = site.run(leave_behind, ["bad"] * 4)
    site.run(leave_behind, ["good"])
    envelope = json.loads(rows(site, "envelope")[0])
    damages = ["{", "[]", *(json.dumps({**envelope, key: "?"}) for key in ("expires", "headers"))]
    for task_id, damage in zip(bad, damages, strict=True):
        damage = damage.replace("'", "")
        site.database.execute(f"UPDATE {TABLE} SET envelope = '{damage}' WHERE task_id='{task_id}'")

    site.run(relay_until_idle)
    assert queued(site) == ["good"]
    assert set(rows(site, "state, attempts")) <= {("waiting", 1), ("waiting", 2)}

    worker = site.start_worker(pool="solo")
    assert "WRONGTYPE" in str(site.client.wait_for_state(unsendable, "FAILURE"))
    for task_id in bad:
        assert "could not be read" in str(site.client.wait_for_state(task_id, "FAILURE"))
    worker.wait_for_log("Gave up on task", count=5)
    assert rows(site, "state, attempts") == [("failed", 3)] * 5


@pytest.mark.deployment(broker="sqs")
def test_a_message_that_sqs_cannot_take_is_no_outage(site):
    site.run(lambda: commit_call(tasks.job, "bad", message_attributes={"a": "not a dict"}))
    site.run(lambda: commit_call(tasks.job, "good"))
    assert rows(site, "state, attempts") == [("waiting", 1)]
    assert site.client.queue_length() == 1


def test_rows_of_another_namespace_or_a_newer_format_are_left_alone(site):
    site.start_producer(safeguards={"NAMESPACE": "other app"}).run(leave_behind, ["foreign"])
    [newer, _] = site.run(leave_behind, ["newer", "ours"])
    site.database.execute(f"UPDATE {TABLE} SET format = format + 1 WHERE task_id = '{newer}'")
    site.database.execute(f"UPDATE {TABLE} SET due_at = due_at - 3600000000")
    others = [
        row for row in rows(site, "format, namespace, due_at") if row[:2] != (FORMAT, "project")
    ]

    worker = site.start_worker(pool="solo")
    worker.wait_for_log("Nobody is sending 1 overdue tasks of namespace 'other app'")
    site.ledger.wait_for("ran")
    wait_until(lambda: rows(site, "format, namespace, due_at") == others)
    assert rows(site, "state, attempts, owner") == [("waiting", 0, None)] * 2
    assert site.ledger.values("ran") == ["ours"]


def test_a_relay_keeps_the_order_of_calls_and_ends_what_has_expired(site):
    [expired] = site.run(leave_behind, ["expired"], expires=0.01)
    site.run(leave_behind, range(20), expires=3600)

    @site.run
    def relayed():
        seen = []
        signals.relayed.connect(lambda task_id, **_: seen.append(task_id), weak=False)
        relay_until_idle()
        return seen

    assert len(relayed) == 20
    site.client.wait_for_state(expired, "REVOKED")
    site.start_worker(pool="solo")
    assert all_that_ran(site) == site.ledger.values("ran") == list(range(20))


@pytest.mark.deployment(proxied=["database"])
def test_a_gevent_workers_relay_outlives_an_outage_of_the_database(site):
    worker = site.start_worker(pool="gevent")
    site.database.proxy.refuse()
    worker.wait_for_log("is waiting to try again")
    direct = {"PORT": site.database.server.port}
    site.start_producer(database_settings=direct).run(leave_behind, range(5))
    site.database.proxy.restore()
    site.ledger.wait_for("ran", 5)
    assert all_that_ran(site) == list(range(5))
