"""Django as people run it: requests, manual transactions, threads, greenlets, loops and forks."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction
from django.test import Client

from celery_safeguards.relay import records
from celery_safeguards.relay.publisher import for_callers
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    all_that_ran,
    commit_call,
    left_to_the_relay,
    queued,
    rolled_back,
    rows,
)
from tests.project import app
from tests.project.models import Item
from tests.project.probes import die
from tests.support.producer import ProducerDied

pytestmark = [
    pytest.mark.corner,
    pytest.mark.deployment(
        tasks=[tasks], settings={"ROOT_URLCONF": "tests.integration.commit.views"}
    ),
]


def get(path):
    return Client(raise_request_exception=False).get(path).status_code


@pytest.mark.deployment(database="pool", database_settings={"ATOMIC_REQUESTS": True})
def test_atomic_requests(site):
    statuses = site.run(lambda: [get(path) for path in ("/write/ok", "/write/error", "/async")])
    assert statuses == [200, 500, 200]
    site.start_worker()
    assert all_that_ran(site) == ["async view", "ok"]


@pytest.mark.parametrize("database", ["postgres", "psycopg2", "mysql", "sqlite"])
def test_autocommit_off(site, database):
    def manually():
        Item.objects.create()
        tasks.scoped.delay("committed")
        with rolled_back():
            tasks.job.delay("savepoint")
        with transaction.atomic():
            tasks.job.delay("block")
        assert app.backend.client.llen("celery") == 0
        transaction.commit()
        tasks.job.delay("rolled back")
        transaction.rollback()

    @site.run
    def _():
        transaction.set_autocommit(False)
        manually()
        tasks.job.delay("autocommit is back")
        transaction.set_autocommit(True)

    assert (queued(site), rows(site)) == (["committed", "block", "autocommit is back"], [])

    producer = site.start_producer(database_settings={"AUTOCOMMIT": False})

    @producer.run
    def _():
        manually()
        Item.objects.create()
        tasks.job.delay("written, and never committed")
        connection.close()
        # Code that writes nothing has no cause to commit.
        tasks.job.delay("closed")
        connection.close()
        get("/only-send")
        get("/async")

    assert queued(site) == ["committed", "block", "closed", "nothing written", "async view"]
    assert "closed with no commit: 1 tasks" in producer.logs()
    with pytest.raises(ProducerDied):

        @producer.run
        def _():
            tasks.job.delay("orphan")
            for_callers(app).send = die
            transaction.commit()

    assert rows(site) == ["waiting"]


@pytest.mark.deployment(database_settings={"AUTOCOMMIT": False})
def test_a_script_with_autocommit_off_sends_as_it_exits(site):
    script = f"import django; django.setup(); from {tasks.__name__} import job; job.delay(1)"
    assert site.start_process(sys.executable, "-c", script).wait() == 0
    assert queued(site) == [1]


@pytest.mark.parametrize(
    ("gevent", "database", "broker"),
    [(False, "pgbouncer", "rabbitmq"), (True, "postgres", "redis"), (True, "pool", "rabbitmq")],
)
def test_threads_and_greenlets_keep_their_transactions_apart(site, gevent, database, broker):
    def commit_or_not(number):
        with transaction.atomic():
            tasks.scoped.delay(number)
            connection.cursor().execute("SELECT pg_sleep(0.002)")
            tasks.job.delay(-number)
            transaction.set_rollback(number % 3 == 0)
        connection.close()

    @site.start_producer(gevent=gevent).run
    def _():
        with ThreadPoolExecutor(15) as threads:
            list(threads.map(commit_or_not, range(60)))

    assert sorted(queued(site)) == [number for number in range(-59, 60) if number % 3]
    assert rows(site) == []


@pytest.mark.parametrize("database", ["postgres", "sqlite"])
def test_calls_from_async_code(site, database):
    @site.run
    def _():
        async def call(value):
            tasks.scoped.delay(value)

        async def call_in_a_thread():
            await sync_to_async(commit_call)(tasks.scoped, "sync_to_async")

        asyncio.run(call("no transaction"))
        asyncio.run(call_in_a_thread())
        for run in (async_to_sync(call), lambda value: asyncio.run(call(value))):
            with rolled_back():
                run("rolled back")
            with transaction.atomic():
                run("committed")
        with left_to_the_relay():
            asyncio.run(call("broker away"))

    assert queued(site) == ["no transaction", "sync_to_async", "committed", "committed"]
    assert rows(site) == ["waiting"]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_forked_children_do_not_share_their_parents_connections(site, broker):
    @site.run
    def _():
        def send_many(name):
            for number in range(30):
                commit_call(tasks.job, f"{name} {number}")

        commit_call(tasks.job, "before")
        connection.close()
        children = []
        for name in "ab":
            if (child := os.fork()) == 0:
                try:
                    send_many(name)
                    records.flush_all()
                finally:
                    os._exit(0)
            children.append(child)
        send_many("c")
        for child in children:
            os.waitpid(child, 0)

    expected = ["before", *(f"{name} {number}" for name in "abc" for number in range(30))]
    assert (sorted(queued(site)), rows(site)) == (sorted(expected), [])
    assert "Cannot publish" not in site.producer.logs()
