"""The user's broker settings hold, and a signal's exception reaches the caller."""

import asyncio
import contextlib
import gc
import signal
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from inspect import CO_GENERATOR
from urllib.request import urlopen

import psutil
import pytest
from celery import Celery, group
from django.db import connections, transaction
from kombu.exceptions import OperationalError

import celery_safeguards
from tests.integration.commit.helpers import (
    BRIEFLY,
    commit_call,
    end_leases,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rows,
    seconds_for,
)
from tests.integration.stock import tasks, transports
from tests.integration.stock.helpers import beside_stock
from tests.project.models import Item
from tests.support.deployment import CELERY
from tests.support.ports import Port
from tests.support.proxy import Proxy
from tests.support.servers.programs import find_uwsgi
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], backend=None)


def sockets_to_the_broker(site):
    opened = psutil.Process(site.producer.pid).net_connections()
    return sum(each.raddr[1:] == (site.broker.server.port,) for each in opened)


@pytest.mark.corner
@pytest.mark.deployment(broker="rabbitmq")
@pytest.mark.parametrize("limit", [1, None])
def test_a_process_keeps_no_more_connections_than_its_pool_limit(deploy, limit):
    site = deploy(celery={"broker_pool_limit": limit})

    @site.run
    def _():
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda task: task.delay(1).id, [tasks.job, tasks.double] * 5))
        # A group holds a connection of the pool while its members are sent.
        assert seconds_for(group(tasks.job.s(n) for n in range(5)).delay) < BRIEFLY

    wait_until(lambda: site.run(relay_until_idle) or site.client.queue_length() == 15)
    wait_until(lambda: sockets_to_the_broker(site) <= (limit or 0))


class SlowToLogIn(Proxy):
    async def _serve(self, from_client, client):
        await asyncio.sleep(3.5)
        await super()._serve(from_client, client)


class Narrow(Proxy):
    async def _pump(self, source, sink):
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while data := await source.read(65536):
                await asyncio.sleep(len(data) / 1e6)
                sink.write(data)
                await sink.drain()


@pytest.mark.parametrize(
    ("link", "size", "broker"),
    [(SlowToLogIn, 1, "rabbitmq"), (Narrow, 4_000_000, "redis")],
    ids=["slow login", "slow link"],
)
@pytest.mark.deployment(hangs=["broker"])
def test_a_slow_broker_gets_each_message_once(site, link, size, broker):
    with contextlib.closing(link(site.broker.server.port)) as proxy:
        url = site.broker.settings()["broker_url"]
        patient = {
            "broker_url": url.replace(f":{proxy.target_port}/", f":{proxy.port}/"),
            "broker_connection_timeout": 30,
        }
        caller, relay = (site.start_producer(celery=patient) for _ in range(2))

        def leave_and_relay():
            with left_to_the_relay():
                commit_call(tasks.job, "r" * size)
            relay_until_idle()

        relay.begin(leave_and_relay)
        caller.run(lambda: commit_call(tasks.job, "c" * size).id)
        relay.result()
        wait_until(lambda: rows(site) == [])
    assert sorted(value[0] for value in queued(site)) == ["c", "r"]


@pytest.mark.corner
def test_a_third_partys_transport_stores_messages_in_its_own_way(site):
    @site.start_producer(celery={"broker_transport": f"{transports.__name__}:Transport"}).run
    def _():
        tasks.job.delay(1)
        with transaction.atomic():
            tasks.job.delay(2)
            tasks.job.delay(3)

    redis = site.broker.server.client()
    assert (redis.llen("own:celery"), redis.llen("celery"), rows(site)) == (3, 0, [])


def test_a_redis_that_fills_up_in_a_batch_gets_each_message_once(site):
    site.run(lambda: tasks.job.apply_async(queue="earlier"))
    redis = site.broker.server.client()
    redis.config_set("maxmemory", redis.info()["used_memory"] + 300_000)

    @site.run
    def _():
        with transaction.atomic():
            for number in range(500):
                tasks.job.apply_async([number], argsrepr="sesame" * 300)

    assert 0 < len(rows(site)) < 500
    redis.config_set("maxmemory", 0)
    wait_until(lambda: site.run(relay_until_idle) or rows(site) == [])
    assert sorted(queued(site)) == list(range(500))
    assert "LPUSH" not in site.producer.logs()


@pytest.mark.deployment(safeguards={"ALL_TASKS": True})
def test_short_lived_apps_leave_no_connections_behind(site):
    url = site.broker.server.url

    @site.run
    def _():
        for _ in range(30):
            with Celery("billing", broker=url, set_as_current=False) as other:
                other.send_task("billing.charge")
        gc.collect()

    assert (site.client.queue_length(), rows(site)) == (30, [])
    assert sockets_to_the_broker(site) <= 2


@beside_stock
@pytest.mark.deployment(safeguards={"ALL_TASKS": True, "NAMESPACE": "project"})
def test_a_second_app_whose_broker_is_down_raises(deploy, plugin):
    site, nobody = deploy(plugin=plugin), Port()
    url = f"redis://127.0.0.1:{nobody.number}/0"

    @site.run
    def _():
        other = Celery("billing", broker=url, set_as_current=False)
        other.conf.broker_transport_options = {"max_retries": 0}
        for block in (contextlib.nullcontext, transaction.atomic):
            with pytest.raises(OperationalError), block():
                other.send_task("billing.charge", retry=False)

    assert not plugin or rows(site) == []


def interrupt_at_each_call():
    """Commits a task again and again, with a signal at each call of our functions in turn."""
    package = celery_safeguards.__path__[0]

    class Timeout(Exception):
        pass

    def ring(number, frame):
        raise Timeout

    def trace(frame, event, argument):
        nonlocal calls_left
        code = frame.f_code
        # Closing a generator counts as a call here, but Python takes no signal there.
        is_ours = code.co_filename.startswith(package) and not code.co_flags & CO_GENERATOR
        if is_ours and not (calls_left := calls_left - 1):
            signal.raise_signal(signal.SIGALRM)
        return None

    signal.signal(signal.SIGALRM, ring)
    commit_call(tasks.scoped, 1)
    swallowed = []
    for number in range(2, 10_000):
        calls_left = number - 1
        try:
            with transaction.atomic():
                Item.objects.create(value=number)
                sys.settrace(trace)
                tasks.scoped.delay(number)
        except Timeout:
            connections["default"].close()  # As at the end of a request.
            del connections["default"]
        else:
            if calls_left > 0:
                return swallowed
            swallowed.append(number)
        finally:
            sys.settrace(None)


@pytest.mark.corner
def test_a_signals_exception_reaches_the_caller_and_neither_loses_nor_doubles_a_task(site):
    site.producer.begin(interrupt_at_each_call)
    assert site.producer.result(120) == []
    site.run(lambda: wait_until(lambda: all(t.daemon for t in threading.enumerate()[1:])))
    end_leases(site)
    wait_until(lambda: site.run(relay_until_idle) or rows(site) == [])
    committed = [value for (value,) in site.database.execute("SELECT value FROM project_item")]
    assert len(committed) > 20
    assert Counter(queued(site)) == Counter([1, *committed])


def test_uwsgis_workers_share_no_socket_with_its_master(site):
    port = Port()
    server = site.start_process(
        *(find_uwsgi(), "--master", "--processes=3", f"--http-socket=127.0.0.1:{port.number}"),
        *("--virtualenv", sys.prefix, "--module=tests.integration.stock.preforked"),
    )
    server.wait_for_log("spawned uWSGI worker 3")

    def get(number):
        with urlopen(f"http://127.0.0.1:{port.number}/{number}", timeout=20) as response:
            return response.read()

    with ThreadPoolExecutor(3) as clients:
        assert set(clients.map(get, range(150))) == {b"sent"}
    assert (sorted(queued(site)), rows(site)) == (list(range(-1, 150)), [])
    assert "Cannot" not in server.logs()


@pytest.mark.deployment(proxied=["broker"])
def test_in_an_outage_only_the_newest_tick_of_each_beat_entry_is_kept(site):
    entries = {name: {"task": "stock.job", "schedule": 0.1, "args": [name]} for name in "ab"}
    beat = site.start_process(*CELERY, "beat", "--loglevel=INFO", celery={"beat_schedule": entries})
    wait_until(site.client.queue_length)
    site.broker.proxy.refuse()
    beat.wait_for_log("until beat's next tick", count=10)
    beat.send_signal(signal.SIGSTOP)
    # It may have been stopped between a tick's write and the delete of the one before.
    assert len(rows(site)) in (2, 3)
    beat.kill()

    queued(site)
    site.broker.proxy.restore()
    site.run(relay_until_idle)
    assert set(queued(site)) == {"a", "b"}


@pytest.mark.deployment(celery={"task_send_sent_event": True})
def test_a_broker_that_falls_silent_once_it_has_the_task_does_not_fail_the_call(site):
    def call_with_a_slow_event():
        from celery_safeguards.producer.direct import DirectPublisher
        from celery_safeguards.relay.transport import Transport

        may_leave, has_asked = DirectPublisher.may_leave, []
        Transport.announce = lambda *_: wait_until(lambda: has_asked)
        DirectPublisher.may_leave = lambda *args: has_asked.append(True) or may_leave(*args)
        return tasks.job.delay("x").id

    task_id = site.run(call_with_a_slow_event)

    tracked = "SELECT task_id, state FROM celery_safeguards_message"
    wait_until(lambda: site.database.execute(tracked) == [(task_id, "queued")])
    assert site.client.queue_length() == 1
