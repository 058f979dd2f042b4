"""The broker, or the database, is down or hangs."""

import os
import signal

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from django.db import OperationalError, connection, transaction
from kombu.exceptions import OperationalError as BrokerError

from celery_safeguards import immediately, signals
from celery_safeguards.relay.publisher import for_callers
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    AT_ONCE,
    BRIEFLY,
    all_that_ran,
    commit_call,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rolled_back,
    rows,
    seconds_for,
)
from tests.project import app
from tests.project.models import Item
from tests.project.probes import pause_at
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], proxied=["broker"])


def call_in_every_way():
    commit_call(tasks.job, "inside")
    commit_call(tasks.fleeting, "not durable")
    tasks.scoped.delay("outside")
    (tasks.job.si("chain 1") | tasks.job.si("chain 2")).delay()
    with rolled_back(), immediately():
        tasks.job.delay("immediate")


@pytest.mark.parametrize(
    ("broker", "fault", "is_connected"),
    [
        ("redis", "refuse", True),
        ("redis", "stall", True),
        ("redis", "stall", False),
        ("rabbitmq", "refuse", False),
        ("rabbitmq", "stall", True),
        ("rabbitmq", "stall", False),
        ("sqs", "stall", True),
    ],
)
def test_calls_outlast_an_outage_of_the_broker(site, broker, fault, is_connected):
    site.run(lambda: for_callers(app).address)
    if is_connected:
        site.run(lambda: tasks.job.apply_async(queue="earlier"))
        wait_until(lambda: rows(site) == [])  # A slow first login goes on after its call.
    getattr(site.broker.proxy, fault)()

    @site.run
    def _():
        assert seconds_for(commit_call, tasks.job, "first") < BRIEFLY
        # Each would take a second if it tried the broker.
        assert seconds_for(call_in_every_way) < AT_ONCE

    assert rows(site) == ["waiting"] * 6
    site.broker.proxy.cut()
    site.broker.proxy.restore()
    site.start_worker(pool="solo")
    site.ledger.wait_for("ran", 7)
    assert sorted(site.ledger.values("ran")) == [
        *("chain 1", "chain 2", "first", "immediate", "inside", "not durable", "outside")
    ]
    site.producer.wait_for_log("again.")
    wait_until(lambda: site.run(lambda: for_callers(app).outage is None))
    site.run(lambda: tasks.job.apply_async(["later"], queue="later"))
    assert site.client.queue_length("later") == 1


@pytest.mark.deployment(proxied=[], append_only=True)
def test_a_running_worker_sends_the_backlog_when_redis_returns(site):
    site.start_worker()
    site.broker.server.kill()
    site.run(call_in_every_way)
    site.broker.server.start()
    site.ledger.wait_for("ran", 6)
    assert len(all_that_ran(site)) == 6


@pytest.mark.deployment(proxied=[])
def test_a_full_redis_is_an_outage_that_spends_no_attempts(site):
    redis = site.broker.server.client()
    redis.config_set("maxmemory", 1)
    site.run(lambda: [commit_call(tasks.job, "inside"), tasks.job.delay("outside")])
    site.start_producer().run(relay_until_idle)
    assert rows(site, "state, attempts") == [("waiting", 0)] * 2
    redis.config_set("maxmemory", 0)
    site.producer.wait_for_log("again.")
    site.run(relay_until_idle)
    assert sorted(queued(site)) == ["inside", "outside"]


@pytest.mark.deployment(proxied=["broker", "database"])
def test_a_call_raises_only_if_broker_and_database_are_both_down(site):
    site.database.proxy.refuse()
    site.run(lambda: tasks.scoped.delay("database down"))
    site.broker.proxy.refuse()
    with pytest.raises(BrokerError, match=r"neither the broker .* nor the database"):
        site.run(lambda: tasks.job.delay("both down"))
    with pytest.raises(OperationalError):
        site.run(lambda: commit_call(tasks.job, "both down"))
    site.broker.proxy.restore()

    @site.run
    def _():
        with left_to_the_relay():
            tasks.job.delay("the broker is back, and we have yet to notice")

    assert queued(site) == ["database down", "the broker is back, and we have yet to notice"]


@pytest.mark.deployment(proxied=["broker", "database"])
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_connections_that_were_dropped_cause_no_duplicate(site, broker):
    site.run(lambda: commit_call(tasks.job, "before"))
    gate = site.hold("committed")

    def commit_and_pause():
        with transaction.atomic():
            transaction.on_commit(lambda: pause_at("committed"))
            tasks.job.delay("after")

    site.producer.begin(commit_and_pause)
    gate.wait_for_arrival()
    site.broker.proxy.cut()
    site.database.proxy.cut()
    gate.release()
    site.producer.result()
    assert (queued(site), rows(site)) == (["before", "after"], [])


def test_a_relay_does_not_overtake_earlier_callbacks_during_an_outage(site):
    site.broker.proxy.refuse()
    site.run(lambda: tasks.job.apply_async(queue="earlier"))
    gate = site.hold("callback")

    def commit_and_pause():
        with transaction.atomic():
            transaction.on_commit(lambda: pause_at("callback"))
            tasks.job.delay("after the callback")

    site.producer.begin(commit_and_pause)
    gate.wait_for_arrival()
    site.broker.proxy.restore()
    site.start_producer().run(relay_until_idle)
    assert (queued(site), site.client.queue_length("earlier")) == ([], 1)


@pytest.mark.deployment(database="sqlite")
def test_an_immediate_task_is_kept_while_its_caller_holds_sqlites_write_lock(site):
    site.broker.proxy.refuse()

    @site.run
    def _():
        for block in (transaction.atomic, rolled_back):
            with block():
                Item.objects.create()
                with rolled_back():
                    assert seconds_for(tasks.hasty.delay, "kept") < BRIEFLY

    assert rows(site) == ["waiting"] * 2


def test_a_soft_time_limit_is_not_taken_for_an_outage(site):
    site.run(lambda: tasks.job.delay("before"))
    site.broker.proxy.stall()

    @site.run
    def _():
        def raise_the_limit(*args):
            raise SoftTimeLimitExceeded

        signal.signal(signal.SIGALRM, raise_the_limit)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        with pytest.raises(SoftTimeLimitExceeded):
            tasks.job.delay("interrupted")
        assert for_callers(app).outage is None


def test_logs_and_errors_hold_no_arguments(site):
    secret = "sesame" + str(os.getpid())
    worker = site.start_worker("--loglevel=WARNING", safeguards={"MAX_REQUEUES": 0})
    site.broker.server.client().set("wrong type", "")
    producer = site.start_producer(settings={"DEBUG": True})
    lost = producer.run(lambda: commit_call(tasks.job, secret, queue="wrong type"))
    site.client.wait_for_state(lost, "FAILURE")
    worker.wait_for_log("Gave up")
    site.broker.proxy.refuse()

    @producer.run
    def seen():
        events = []
        for event in (signals.deferred, signals.sent):
            event.connect(lambda **details: events.append(details), weak=False)
        commit_call(tasks.job, secret)
        tasks.job.delay(secret)
        connection.cursor().execute(
            "ALTER TABLE celery_safeguards_message ADD CHECK (id < 0) NOT VALID"
        )
        with pytest.raises(BrokerError) as refusal:
            tasks.job.delay(secret)
        return repr([connection.queries, events, refusal.value])

    assert "Cannot publish" in producer.logs()
    assert secret not in seen + producer.logs() + worker.logs() + str(rows(site, "reason"))


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_broker_that_answers_late_gets_no_duplicate(site, broker):
    outsider, relay = site.start_producer(), site.start_producer()
    for producer in (site.producer, outsider, relay):
        producer.run(lambda: tasks.job.delay("before"))

    @relay.run
    def _():
        with left_to_the_relay():
            commit_call(tasks.job, "relayed")

    assert queued(site) == ["before"] * 3
    site.broker.proxy.stall()
    relay.begin(relay_until_idle)
    outsider.begin(lambda: tasks.job.delay("outside"))
    site.run(lambda: commit_call(tasks.job, "inside"))
    outsider.result()
    relay.wait_for_log("did not answer in time")
    assert rows(site) == ["waiting"] * 3
    site.broker.proxy.restore()
    relay.result()
    wait_until(lambda: rows(site) == [])  # With no relay left to send them again.
    assert sorted(queued(site)) == ["inside", "outside", "relayed"]
