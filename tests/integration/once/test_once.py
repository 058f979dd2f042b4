"""`once=True`: the claim that waits for the database, and needs no bootstep."""

import os
import signal
import time

import pytest
from django.db import transaction

from celery_safeguards import lifecycle, revoke
from celery_safeguards.db import starts
from celery_safeguards.relay.rabbitmq import RabbitMQTransport
from celery_safeguards.relay.transport import PublishResult
from celery_safeguards.utils.timestamps import span
from tests.integration.commit.helpers import relay_until_idle
from tests.integration.once import tasks
from tests.integration.revocation.running import drain
from tests.integration.tracking.helpers import wait_for_states
from tests.project.config import config
from tests.project.probes import die
from tests.support.ledger import Ledger
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards={"RELAY_AFTER": 0.5})

DUPLICATE = "another copy of it has started"
SLOW_CLAIM = "tests.integration.once.slow_claim"


def count(site, table):
    return site.database.execute(f"SELECT COUNT(*) FROM celery_safeguards_{table}")[0][0]


def publish_and_crash(site, enqueue):
    """Kill the producer between the publish and its record, so that a relay sends a copy."""
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            lifecycle.sent = die
            transaction.atomic(enqueue)()

    assert count(site, "message") > 0


def relay(site):
    """Let the dead producer's lease run out."""
    site.database.execute("UPDATE celery_safeguards_message SET due_at = 0 WHERE state = 'waiting'")
    site.run(relay_until_idle)


@pytest.mark.parametrize(
    ("database", "broker", "bootstep"),
    [("postgres", "redis", False), ("mysql", "rabbitmq", True), ("sqlite", "redis", True)],
)
def test_one_copy_starts(site, database, broker, bootstep):
    def enqueue():
        tasks.unguarded.delay("unguarded")
        tasks.charge.apply_async(["once"], task_id="once")
        tasks.charge.delay("called twice")
        tasks.charge.delay("called twice")
        tasks.retried.delay()

    publish_and_crash(site, enqueue)
    relay(site)
    worker = site.start_worker(bootstep=bootstep)
    worker.wait_for_log(DUPLICATE, count=4 + bootstep)
    drain(site, generations=3)
    assert sorted(site.ledger.values("charged")) == [
        *["called twice"] * 2,
        "once",
        *["unguarded"] * (1 if bootstep else 2),
    ]
    assert site.ledger.values("try") == [0, 1, 2]
    assert site.client.state("once") == "SUCCESS"
    assert count(site, "start") == 0


def test_copies_that_race_in_several_processes_start_once(site):
    publish_and_crash(site, lambda: [tasks.charge.delay(order) for order in range(3)])
    relay(site)
    with site.hold("claim") as gate:
        worker = site.start_worker(concurrency=6, tasks=[tasks, SLOW_CLAIM])
        gate.wait_for_arrival(6)
    worker.wait_for_log(DUPLICATE, count=3)
    site.ledger.wait_for("charged", 3)
    assert sorted(site.ledger.values("charged")) == [0, 1, 2]


@pytest.mark.corner
def test_with_no_bootstep_a_late_copy_leaves_the_result_of_the_first_alone(deploy):
    site = deploy(backend="sqlite", safeguards={"RELAY_AFTER": 600}, bootstep=False)

    def enqueue():
        tasks.charge.apply_async([1], task_id="charged")
        tasks.declined.apply_async(task_id="declined")

    publish_and_crash(site, enqueue)
    relay(site)
    with site.hold("declined") as gate:
        worker = site.start_worker()
        gate.wait_for_arrival()
        assert site.client.state("declined") == "STARTED"
        site.run(revoke, "order:1")
    worker.wait_for_log(DUPLICATE, count=2)
    assert (site.client.state("charged"), site.client.state("declined")) == ("SUCCESS", "FAILURE")


@pytest.mark.parametrize("bootstep", [True, False])
def test_with_acks_late_it_starts_again_after_a_death(deploy, bootstep):
    site = deploy(broker="rabbitmq", bootstep=bootstep)
    worker = site.start_worker()
    with site.hold("redelivered") as gate:
        task_id = site.run(lambda: tasks.redelivered.delay())
        os.kill(gate.wait_for_arrival()[0], signal.SIGKILL)
        gate.wait_for_arrival(2)
        worker.kill()
    site.start_worker()
    site.client.wait_for_state(task_id, "SUCCESS")
    assert site.ledger.count("began") == 3


@pytest.mark.deployment(broker="rabbitmq", safeguards={"REQUEUE_DELAY": 0.2, "MAX_REQUEUES": 999})
def test_a_redelivered_copy_that_is_parked_still_starts(site):
    worker = site.start_worker()
    with site.hold("redelivered") as gate:
        task_id = site.run(lambda: tasks.redelivered.delay())
        gate.wait_for_arrival()
        worker.kill()
    ignorant = site.start_worker(tasks=[])
    ignorant.wait_for_log("Keeping")
    site.start_worker()
    site.client.wait_for_state(task_id, "SUCCESS")
    assert site.ledger.count("began") == 2


@pytest.mark.deployment(broker="rabbitmq", proxied=["database"])
def test_a_redelivered_copy_that_cannot_be_parked_still_starts(site):
    worker = site.start_worker()
    with site.hold("redelivered") as gate:
        task_id = site.run(lambda: tasks.redelivered.delay())
        gate.wait_for_arrival()
        worker.kill()
    site.database.proxy.refuse()
    ignorant = site.start_worker(tasks=[])
    ignorant.wait_for_log("go back on their queue")
    site.database.proxy.restore()
    ignorant.wait_for_log("Keeping")
    site.start_worker()
    site.client.wait_for_state(task_id, "SUCCESS")
    assert site.ledger.count("began") == 2


@pytest.mark.deployment(proxied=["database"], safeguards={"REQUEUE_DELAY": 1})
def test_copies_wait_for_the_database_and_then_one_starts(site):
    publish_and_crash(site, lambda: tasks.charge.apply_async([1], task_id="charged"))
    relay(site)
    site.database.proxy.refuse()
    worker = site.start_worker()
    worker.wait_for_log("[charged] received", count=3)
    assert site.ledger.count("charged") == 0
    site.database.proxy.restore()
    worker.wait_for_log(DUPLICATE)
    site.client.wait_for_state("charged", "SUCCESS")
    assert site.ledger.count("charged") == 1


@pytest.mark.deployment(broker="rabbitmq", proxied=["database"], safeguards={"REQUEUE_DELAY": 1})
def test_a_redelivered_copy_that_waits_for_the_database_still_starts(site):
    worker = site.start_worker()
    with site.hold("redelivered") as gate:
        task_id = site.run(lambda: tasks.redelivered.delay())
        gate.wait_for_arrival()
        worker.kill()
    site.database.proxy.refuse()
    site.start_worker().wait_for_log("Tasks that need the database wait")
    site.database.proxy.restore()
    site.client.wait_for_state(task_id, "SUCCESS")
    assert site.ledger.count("began") == 2


@pytest.mark.deployment(proxied=["database", "broker"], broker="rabbitmq")
def test_a_task_sent_back_with_no_confirm_starts_once(site):
    worker = site.start_worker(tasks=[tasks, SLOW_CLAIM], pool="threads")
    site.run(lambda: tasks.retried.delay())  # Opens the worker's connection for publishing.
    site.ledger.wait_for("try", 3)
    with site.hold("claim") as gate:
        site.run(lambda: tasks.charge.delay(1))
        gate.wait_for_arrival()
        site.database.proxy.refuse()
        site.broker.proxy.stall()
    worker.wait_for_log("Cannot send tasks back")
    site.database.proxy.restore()
    site.ledger.wait_for("charged")
    site.broker.proxy.restore()  # The broker now gets what it never confirmed.
    worker.wait_for_log(DUPLICATE)
    assert site.ledger.count("charged") == 1


def test_workers_delete_the_records_of_release_0_1_that_have_expired(site):
    site.database.execute(f"INSERT INTO celery_safeguards_start VALUES (0, 1, {span(time.time())})")
    site.database.execute(
        "INSERT INTO celery_safeguards_start (id, copy, started_at) "
        f"SELECT n, 0, started_at - {span(starts.REMEMBERED_FOR.total_seconds())} "
        f"FROM celery_safeguards_start, generate_series(1, {starts.EXPIRED_AT_ONCE + 1}) AS n"
    )
    site.start_worker()
    wait_until(lambda: count(site, "start") == 1)


@pytest.mark.deployment(broker="rabbitmq")
def test_storing_a_message_that_got_no_confirm_does_not_let_it_start_again(site):
    site.start_worker(pool="solo")

    def lose_the_confirm():
        def send(transport, messages, result):
            stock(transport, messages, PublishResult())
            Ledger(config.directory / "ledger").wait_for("charged")
            RabbitMQTransport.send = stock
            result.refused.append((0, ConnectionError()))

        stock, RabbitMQTransport.send = RabbitMQTransport.send, send
        tasks.charge.delay(1)

    site.run(lose_the_confirm)
    wait_for_states(site, succeeded=1)
    drain(site)
    assert site.ledger.count("charged") == 1
