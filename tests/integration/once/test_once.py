"""`once=True`: of the copies of a message that we published, only one starts."""

import os
import signal

import pytest
from django.db import transaction

from celery_safeguards import lifecycle, revoke
from celery_safeguards.db import starts
from celery_safeguards.relay import publisher
from celery_safeguards.relay.rabbitmq import RabbitMQTransport
from celery_safeguards.relay.transport import PublishResult
from celery_safeguards.utils.timestamps import span
from tests.integration.once import tasks
from tests.integration.revocation.running import drain
from tests.project.config import config
from tests.project.probes import die
from tests.support.ledger import Ledger
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards={"RELAY_AFTER": 0.5})

DUPLICATE = "another copy of it has started"


def count(site, table):
    return site.database.execute(f"SELECT COUNT(*) FROM celery_safeguards_{table}")[0][0]


def publish_and_crash(site, enqueue):
    """Kill the producer between the publish and the delete, so that a relay sends a copy."""
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            lifecycle.delete = die
            transaction.atomic(enqueue)()

    assert count(site, "message") > 0


def relay(site):
    """Let the dead producer's lease run out."""
    site.database.execute("UPDATE celery_safeguards_message SET due_at = 0")
    wait_until(lambda: count(site, "message") == 0)


@pytest.mark.parametrize(
    ("database", "broker"), [("postgres", "redis"), ("mysql", "rabbitmq"), ("sqlite", "redis")]
)
def test_one_copy_starts_where_two_would_have(site, database, broker):
    def enqueue():
        tasks.unguarded.delay("unguarded")
        tasks.charge.apply_async(["once"], task_id="once")
        tasks.charge.delay("called twice")
        tasks.charge.delay("called twice")
        tasks.retried.delay()

    publish_and_crash(site, enqueue)
    worker = site.start_worker()
    relay(site)
    worker.wait_for_log(DUPLICATE, count=4)
    drain(site, generations=3)
    assert sorted(site.ledger.values("charged")) == [
        *["called twice"] * 2,
        "once",
        *["unguarded"] * 2,
    ]
    assert site.ledger.values("try") == [0, 1, 2]
    assert site.client.state("once") == "SUCCESS"


def test_copies_that_race_in_several_processes_start_once(site):
    publish_and_crash(site, lambda: [tasks.charge.delay(order) for order in range(3)])
    with site.hold("prerun") as gate:
        modules = [tasks, "tests.integration.revocation.slow_start"]
        worker = site.start_worker(concurrency=6, tasks=modules)
        relay(site)
        gate.wait_for_arrival(6)
    worker.wait_for_log(DUPLICATE, count=3)
    site.ledger.wait_for("charged", 3)
    assert sorted(site.ledger.values("charged")) == [0, 1, 2]


@pytest.mark.corner
def test_a_late_copy_leaves_the_result_of_the_first_alone(deploy):
    site = deploy(backend="sqlite", safeguards={"RELAY_AFTER": 600})

    def enqueue():
        tasks.charge.apply_async([1], task_id="charged")
        tasks.declined.apply_async(task_id="declined")

    publish_and_crash(site, enqueue)
    with site.hold("declined") as gate:
        worker = site.start_worker()
        gate.wait_for_arrival()
        assert site.client.state("declined") == "STARTED"
    site.client.wait_for_state("declined", "FAILURE")
    site.run(revoke, "order:1")
    relay(site)
    worker.wait_for_log(DUPLICATE, count=2)
    assert (site.client.state("charged"), site.client.state("declined")) == ("SUCCESS", "FAILURE")


def test_the_brokers_redelivery_of_the_same_copy_starts_again(deploy):
    site = deploy(broker="rabbitmq")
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
    site.database.proxy.refuse()
    worker = site.start_worker()
    worker.wait_for_log("[charged] received", count=2)
    assert site.ledger.count("charged") == 0
    site.database.proxy.restore()
    relay(site)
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
    worker = site.start_worker(
        tasks=[tasks, "tests.integration.revocation.slow_start"], pool="threads"
    )
    site.run(lambda: tasks.retried.delay())  # Opens the worker's connection for publishing.
    site.ledger.wait_for("try", 3)
    with site.hold("prerun") as gate:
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


def test_workers_delete_the_records_that_have_expired(site):
    worker = site.start_worker()
    site.run(lambda: tasks.charge.delay(1))
    site.ledger.wait_for("charged")
    worker.kill()
    site.database.execute(
        "INSERT INTO celery_safeguards_start (id, copy, started_at) "
        f"SELECT n, 0, started_at - {span(starts.REMEMBERED_FOR.total_seconds())} "
        f"FROM celery_safeguards_start, generate_series(1, {starts.EXPIRED_AT_ONCE + 1}) AS n"
    )
    site.start_worker()
    wait_until(lambda: count(site, "start") == 1)


@pytest.mark.deployment(broker="rabbitmq")
def test_storing_a_message_that_got_no_confirm_does_not_let_it_start_again(site):
    worker = site.start_worker(pool="solo")

    def lose_the_confirm():
        def send(transport, messages, result):
            stock(transport, messages, PublishResult())
            Ledger(config.directory / "ledger").wait_for("charged")
            RabbitMQTransport.send = stock
            result.refused.append((0, ConnectionError()))

        stock, RabbitMQTransport.send = RabbitMQTransport.send, send
        publisher.ANSWER_WITHIN = 60
        tasks.charge.delay(1)

    site.run(lose_the_confirm)
    worker.wait_for_log(DUPLICATE)
    assert site.ledger.count("charged") == 1
