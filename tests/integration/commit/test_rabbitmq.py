"""On RabbitMQ, a row goes only once the broker has routed and confirmed its message."""

import contextlib
import socket
from uuid import uuid4

import psutil
import pytest
from amqp.exceptions import FrameSyntaxError
from django.db import transaction
from kombu import Exchange, Queue

from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    AT_ONCE,
    BRIEFLY,
    TABLE,
    all_that_ran,
    commit_call,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rows,
    seconds_for,
)
from tests.project import app
from tests.project.probes import pause_at
from tests.support.waiting import assert_stays, wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], broker="rabbitmq")


@contextlib.contextmanager
def channel_of(site):
    with site.client.app.connection_for_write() as connection:
        yield connection.default_channel


def retry_now(site):
    site.database.execute(f"UPDATE {TABLE} SET due_at = 0")
    site.run(relay_until_idle)


def between_others(value, **options):
    with transaction.atomic():
        for number in range(10):
            tasks.job.delay(number)
        tasks.job.apply_async([value], **options)
        for number in range(10, 20):
            tasks.job.delay(number)


@pytest.mark.corner
def test_queues_that_are_new_deleted_or_declared_otherwise(site):
    site.run(lambda: commit_call(tasks.job, "to a new queue", queue="new"))
    assert queued(site, "new") == ["to a new queue"]

    with channel_of(site) as channel:
        channel.queue_delete("new")
        Queue("different", max_priority=5).declare(channel=channel)
    site.run(lambda: commit_call(tasks.job, "to a deleted queue", queue="new"))
    site.run(lambda: commit_call(tasks.job, "past a 406", queue="different"))
    assert queued(site, "new") == ["to a deleted queue"]
    assert queued(site, "different") == ["past a 406"]
    assert rows(site) == []


def test_an_unroutable_message_waits_for_its_binding(site):
    route = {"exchange": "news", "routing_key": "sport", "declare": []}
    site.run(between_others, "late", **route)
    assert "no exchange 'news'" in rows(site, "reason")[0]
    assert queued(site) == list(range(20))

    with channel_of(site) as channel:
        Exchange("news", "topic").declare(channel=channel)
        retry_now(site)
        assert "no queue is bound to exchange 'news' with key 'sport'" in rows(site, "reason")[0]
        Queue("sport", Exchange("news", "topic"), "sport").declare(channel=channel)
    retry_now(site)
    assert (queued(site, "sport"), rows(site)) == (["late"], [])


def test_a_nacked_message_waits_for_room(site):
    small = Queue("small", queue_arguments={"x-max-length": 2, "x-overflow": "reject-publish"})

    @site.run
    def _():
        with transaction.atomic():
            for number in range(3):
                tasks.job.apply_async([number], queue=small)

    [reason] = rows(site, "reason")
    assert "the queue may be full" in reason
    assert queued(site, "small") == [0, 1]
    retry_now(site)
    assert (queued(site, "small"), rows(site)) == ([2], [])


@pytest.mark.deployment(safeguards={"REQUEUE_DELAY": 0.3, "MAX_REQUEUES": 1000})
def test_a_message_that_one_of_its_queues_nacks_starts_once_in_each(site):
    news = Exchange("news", "fanout")
    one_only = {"x-max-length": 1, "x-overflow": "reject-publish"}
    queues = [Queue("celery"), Queue("roomy", news), Queue("full", news, queue_arguments=one_only)]
    with channel_of(site) as channel:
        for queue in queues:
            queue.declare(channel=channel)
    site.client.send_task("note", exchange="", routing_key="full", queue=queues[2])
    wait_until(lambda: site.client.queue_length("full") == 1)
    worker = site.start_worker(queues=["celery", "roomy"], celery={"task_queues": queues})

    @site.run
    def _():
        route = {"exchange": "news", "routing_key": "any", "declare": []}
        commit_call(tasks.job, "committed", **route)
        tasks.job.apply_async(["direct"], **route)

    site.ledger.wait_for("ran", 2)
    wait_until(lambda: worker.logs().count("another copy of it has started") >= 2)
    assert sorted(site.ledger.values("ran")) == ["committed", "direct"]

    site.client.app.control.add_consumer("full")
    site.ledger.wait_for("ran", 4)
    assert all_that_ran(site) == ["committed", "committed", "direct", "direct"]


@pytest.mark.corner
def test_a_message_that_closes_the_channel_duplicates_no_other(site):
    for count, options in enumerate(
        [
            {"user_id": "somebody else"},
            {"exchange": "amq.topic", "routing_key": "x" * 256},
            {"priority": 1000},
        ]
    ):
        site.run(between_others, "refused", **options)
        assert queued(site) == list(range(20))
        assert len(rows(site)) == count + 1


def test_an_oversized_message_duplicates_no_other(site):
    def set_limit(size):
        # Releases of RabbitMQ differ in which of the two they read.
        command = f"application:set_env(rabbit, max_message_size, {size}), "
        command += f"persistent_term:put(max_message_size, {size})."
        site.broker.server._run("rabbitmqctl", "eval", command)

    set_limit(50_000)
    try:
        site.run(between_others, "x" * 60_000)
    finally:
        set_limit(2**24)
    assert queued(site) == list(range(20))
    assert "larger than" in rows(site, "reason")[0]


def test_a_message_that_closes_the_connection_blocks_no_other(site):
    site.run(lambda: between_others("poison", headers={"padding": "x" * 200_000}))
    site.producer.wait_for_log("again.")
    retry_now(site)
    retry_now(site)
    assert (queued(site), len(rows(site))) == (list(range(20)), 1)


@pytest.mark.corner
def test_a_header_that_amqp_cannot_carry_raises_at_the_call(site):
    @site.run
    def _():
        with transaction.atomic():
            with pytest.raises(FrameSyntaxError):
                tasks.job.apply_async(["bad"], headers={"id": uuid4()})
            tasks.job.delay("good")

    assert (queued(site), rows(site)) == (["good"], [])


@contextlib.contextmanager
def memory_alarm(server):
    def set_watermark(fraction):
        server._run("rabbitmqctl", "set_vm_memory_high_watermark", fraction)

    set_watermark("0.00001")
    try:
        yield
    finally:
        set_watermark("0.6")


@pytest.mark.deployment(hangs=["broker"])
def test_a_memory_alarm_is_an_outage(site):
    def ports_to_the_broker():
        sockets = psutil.Process(site.producer.pid).net_connections()
        return {s.laddr.port for s in sockets if s.raddr[1:] == (site.broker.server.port,)}

    site.run(lambda: tasks.job.apply_async(queue="earlier"))
    first_link = ports_to_the_broker()
    with memory_alarm(site.broker.server):

        @site.run
        def _():
            assert seconds_for(commit_call, tasks.job, "first") < BRIEFLY
            assert seconds_for(lambda: [tasks.job.delay(n) for n in range(10)]) < AT_ONCE

        assert rows(site) == ["waiting"] * 11
        # The broker cannot see a blocked connection close, so the probe keeps to one.
        ports = wait_until(lambda: ports_to_the_broker() - first_link)
        assert_stays(lambda: ports_to_the_broker() - first_link == ports, seconds=2)
        assert "again." not in site.producer.logs()
    site.producer.wait_for_log("again.")
    wait_until(lambda: site.run(relay_until_idle) or rows(site) == [])
    assert set(queued(site)) == {"first", *range(10)}


@pytest.mark.deployment(backend="rpc")
@pytest.mark.corner
def test_the_rpc_backend_gets_replies_that_come_before_the_wait(site):
    site.start_worker()

    def call_and_get_later():
        with left_to_the_relay():
            relayed = commit_call(tasks.job, "relayed")
        pause_at("get")
        return relayed.get(timeout=20), commit_call(tasks.job, "direct").get(timeout=20)

    with site.hold("get"):
        site.producer.begin(call_and_get_later)
        site.ledger.wait_for("ran")
        site.ledger.wait_for("note", task_id=site.client.send_task("note", ignore_result=True))
    assert site.producer.result() == ("relayed", "direct")


@pytest.mark.deployment(broker="quorum")
@pytest.mark.corner
def test_quorum_queues(site):
    site.run(between_others, "middle")
    assert (queued(site), rows(site)) == ([*range(10), "middle", *range(10, 20)], [])


def test_a_message_for_the_delayed_exchange_is_not_asked_to_find_a_queue_at_once(site):
    # That plugin returns what it delays, as this exchange with no binding would.
    route = {"exchange": "amq.fanout", "routing_key": "any", "declare": []}
    site.run(between_others, "later", headers={"x-delay": 9}, **route)
    assert (queued(site), rows(site)) == (list(range(20)), [])


@pytest.mark.deployment(proxied=["broker"])
@pytest.mark.corner
def test_a_broker_that_stops_reading_in_a_large_batch_gets_no_duplicate(site):
    def commit_large(numbers):
        with transaction.atomic():
            for number in numbers:
                tasks.job.apply_async([number], headers={"padding": "x" * 3000})

    @site.run
    def _():
        tasks.job.apply_async(queue="earlier")
        commit_large([1000])
        with app.pool.acquire() as used:
            used.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**16)

    assert queued(site) == [1000]
    site.broker.proxy.stall()
    site.run(commit_large, range(500))
    site.broker.proxy.restore()
    wait_until(lambda: not any(rows(site, "owner")))
    site.start_producer().run(relay_until_idle)
    assert (sorted(queued(site)), rows(site)) == (list(range(500)), [])
