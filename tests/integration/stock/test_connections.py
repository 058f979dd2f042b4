"""Our connections to the database leave the user's alone, and are few."""

import asyncio
import os
import threading

import pytest
from django.db import connection, connections, transaction

from celery_safeguards import revoke
from celery_safeguards.db import pool
from tests.integration.commit.helpers import BRIEFLY, commit_call, seconds_for, take_all
from tests.integration.stock import tasks, tokens
from tests.integration.stock.helpers import logins, sessions
from tests.project.models import Item
from tests.support.servers import MariaDB, Postgres
from tests.support.waiting import assert_stays, wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])

CONNECTION_POOL = "dj_db_conn_pool.backends.postgresql"
GEVENT_POOL = "django_db_geventpool.backends.postgresql_psycopg3"


def query(statement):
    with connection.cursor() as cursor:
        cursor.execute(statement)
        return cursor.fetchone()[0]


@pytest.mark.corner
@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_a_send_leaves_djangos_connection_as_it_found_it(site, database):
    @site.run
    def _():
        tasks.scoped.delay(1, "revoked")
        revoke("campaign:1")
        tasks.scoped.delay(1, "closed")
        assert connection.connection is None
        connection.ensure_connection()
        session = connection.connection
        tasks.scoped.delay(1, "open")
        assert connection.connection is session

    site.start_worker(pool="solo")
    site.ledger.wait_for("ran", 2)
    assert site.ledger.values("ran") == ["closed", "open"]


def test_processes_forked_after_a_send_get_their_own_rows(site):
    @site.run
    def exit_codes():
        tasks.scoped.delay(1)
        children = []
        for child in range(3):
            if not (pid := os.fork()):
                try:
                    tasks.scoped.delay(1)
                    numbers = range(child * 100, child * 100 + 100)
                    os._exit(any(query(f"SELECT {n}") != n for n in numbers))
                finally:
                    os._exit(2)
            children.append(pid)
        tasks.scoped.delay(1)
        return [os.waitpid(pid, 0)[1] for pid in children]

    assert (exit_codes, site.client.queue_length()) == ([0, 0, 0], 5)
    assert "Cannot read" not in site.producer.logs()


@pytest.mark.deployment(
    database="pool", database_settings={"OPTIONS": {"pool": {"max_size": 2, "timeout": 2}}}
)
def test_short_threads_that_only_send_take_nothing_from_djangos_pool(site):
    @site.run
    def _():
        for _ in range(5):
            thread = threading.Thread(target=tasks.scoped.delay, args=[1])
            thread.start()
            thread.join()
        assert connection.pool.closed
        assert Item.objects.count() == 0


def test_async_code_shares_one_connection_and_lets_it_go(site):
    before = logins(site)

    @site.run
    def _():
        async def view():
            for _ in range(50):
                tasks.scoped.delay(1)

        asyncio.run(view())

    wait_until(lambda: not sessions(site))
    assert logins(site) - before <= 5  # A connection is replaced every few seconds.


@pytest.mark.corner
def test_a_prefork_worker_holds_one_for_each_process_and_two_more(site):
    site.start_worker(concurrency=4)
    before = logins(site)
    with site.hold("ask") as gate:
        for _ in range(20):
            site.client.send_task(tasks.ask.name, "SELECT 1")
        gate.wait_for_arrival(4)
        assert_stays(lambda: sessions(site) <= 4 + 2, seconds=0.5)
    site.ledger.wait_for("answer", 20)
    for _ in range(20):
        site.client.send_task(tasks.scoped.name, 1)
    site.ledger.wait_for("ran", 20)
    wait_until(lambda: sessions(site) <= 2)
    # Stock Celery logs in once for each task that makes a query. Twice would be 40.
    assert logins(site) - before < 40


def test_greenlets_share_a_few(site):
    for _ in range(100):
        site.client.send_task(tasks.scoped.name, 1)
    site.start_worker(pool="gevent", concurrency=50)
    most = pool.MAX_FOR_CALLERS + pool.MAX_FOR_BACKGROUND

    def have_all_run():
        assert sessions(site) <= most
        return site.ledger.count("ran") == 100

    wait_until(have_all_run)


@pytest.mark.corner
@pytest.mark.deployment(database="pool")
def test_ours_log_in_through_the_pools_connection_class(site):
    login = {"USER": "nobody", "OPTIONS": {"pool": {"connection_class": tokens.WithToken}}}
    site.start_worker(database_settings=login)
    site.client.send_task(tasks.ask.name, "SELECT current_user")
    assert site.ledger.wait_for("answer")[0].value == "postgres"
    wait_until(lambda: site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat"))


class WithBinaryLog(MariaDB):
    def _arguments(self):
        return [*super()._arguments(), "--log-bin=log", "--server-id=1", "--binlog-format=MIXED"]


@pytest.mark.mariadb
def test_ours_keep_the_isolation_level_that_a_statement_log_needs(deploy, monkeypatch):
    monkeypatch.setattr("tests.support.databases.MariaDB", WithBinaryLog)
    strict = {"OPTIONS": {"isolation_level": "repeatable read"}}
    site = deploy(database="mysql", database_settings=strict)
    site.database.server.execute("SET GLOBAL binlog_format = STATEMENT")
    site.start_worker(pool="solo")
    site.client.send_task("unknown")
    wait_until(lambda: site.database.execute("SELECT 1 FROM celery_safeguards_message"))


@pytest.mark.parametrize(
    ("engine", "worker_pool", "options", "isolation"),
    [
        (CONNECTION_POOL, "threads", {"isolation_level": 4}, "serializable"),
        (GEVENT_POOL, "gevent", {"MAX_CONNS": 1}, "read committed"),
        ("django.db.backends.postgresql", "prefork", {"isolation_level": 4}, "serializable"),
    ],
)
def test_ours_change_nothing_for_the_connections_of_tasks(
    deploy, engine, worker_pool, options, isolation
):
    site = deploy(database_settings={"ENGINE": engine, "OPTIONS": options})
    site.start_worker(pool=worker_pool, concurrency=1 if worker_pool == "prefork" else 8)

    @site.run
    def _():
        for count in (1, 10):
            with transaction.atomic():
                Item.objects.create()
                for _ in range(count):
                    tasks.scoped.delay(1)

    site.ledger.wait_for("ran", 11)
    site.client.send_task(tasks.ask.name, "SHOW transaction_isolation")
    assert site.ledger.wait_for("answer")[0].value == isolation
    assert "takes no" not in site.producer.logs()


@pytest.mark.deployment(aliases=["replica"], celery={"task_always_eager": True})
def test_an_alias_that_is_a_proxy_of_another_is_one_transaction(site):
    @site.run
    def _():
        class SameConnection:
            alias = "replica"

            def __getattr__(self, name):
                return getattr(connections["default"], name)

        for replica in (SameConnection(), connections["default"]):
            connections["replica"] = replica
            assert commit_call(tasks.job, "ran").state == "SUCCESS"


@pytest.mark.deployment(proxied=["database"])
def test_a_worker_reads_cutoffs_from_the_new_server_soon_after_a_switchover(site):
    name = site.database.names["default"]
    with Postgres() as new:
        new.create_database(name)
        direct = {"PORT": new.port}
        site.manage("migrate", "--run-syncdb", database_settings=direct)
        web = site.start_producer(database_settings=direct)
        web.run(lambda: revoke("campaign:1", created_before=None))
        site.start_worker()

        def is_skipped():
            task_id = site.client.send_task(tasks.scoped.name, 1)
            wait_until(lambda: site.client.state(task_id) != "PENDING")
            return site.client.state(task_id) == "REVOKED"

        assert not is_skipped()
        site.database.proxy.target_port = new.port  # The old server keeps its sessions.
        wait_until(is_skipped)


@pytest.mark.deployment(proxied=["database"])
@pytest.mark.parametrize(
    ("database", "is_open"), [("postgres", False), ("postgres", True), ("mysql", True)]
)
def test_a_hanging_database_holds_up_one_call_briefly(site, database, is_open):
    @site.run
    def _():
        if is_open:
            connection.cursor().execute("CREATE TEMPORARY TABLE session_state (n int)")
        tasks.scoped.delay(1)

    site.database.proxy.stall()
    assert site.run(seconds_for, lambda: [tasks.scoped.delay(1) for _ in range(20)]) < BRIEFLY
    assert len(take_all(site.client.app)) == 21
    if is_open:
        site.producer.begin(query, "SELECT COUNT(*) FROM session_state")
        site.database.proxy.restore()
        assert site.producer.result() == 0


@pytest.mark.deployment(aliases=["reports"])
def test_a_worker_backs_off_from_a_database_that_refuses_it(site):
    databases = site.database.settings()
    databases["reports"]["USER"] = login = f"stranger_{site.broker.space}"
    site.start_worker(pool="solo", settings={"DATABASES": databases})
    wait_until(lambda: site.database.server.logs().count(login) >= 3)
    # Its threads share one try a second, and each then waits longer.
    assert_stays(lambda: site.database.server.logs().count(login) <= 6, seconds=3)
