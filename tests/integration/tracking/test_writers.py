"""Several processes write the same rows at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
from django.db import connection, transaction

from celery_safeguards import lifecycle
from celery_safeguards.claim import Claim, Ending
from celery_safeguards.db import rows, scope_index, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Row, State
from celery_safeguards.message import Header, Message
from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import TABLE
from tests.support.operations import safeguards
from tests.support.waiting import wait_until


def row(row_id, *scopes):
    header = Header(token=row_id, scopes=list(scopes))
    return Row.of_sent(Message.unreadable("task", str(row_id), "celery", header))


def store(*rows, before_commit=lambda: None):
    lifecycle.store(connection, "shop", "", rows, before_commit)


def count(site, table):
    return site.database.execute(f"SELECT COUNT(*) FROM {table}")[0][0]


def test_a_batch_takes_rows_and_scopes_in_the_order_of_a_claim(site):
    @site.run
    def _():
        with ThreadPoolExecutor() as threads, transaction.atomic():
            # A claim's one statement, in two halves. And then a further row, as in a batch.
            connection.cursor().execute("SELECT 1")
            store(row(1))
            batch = threads.submit(store, row(2, "a"), row(1, "a"))
            blocked_by_us = (
                "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
            )
            wait_until(lambda: sql.fetch(connection, blocked_by_us))
            scope_index.add(connection, "shop", {1: ["a"]})
            store(row(2, "a"))
        batch.result()

    assert (count(site, TABLE), count(site, "celery_safeguards_scope")) == (2, 2)


@pytest.mark.parametrize("database", ["postgres", "psycopg2", "mysql"])
def test_the_loser_of_a_deadlock_tries_again(site, database):
    @site.run
    def tries():
        store(row(1), row(2))
        both_have_one, tries = threading.Barrier(2), []

        def update(own, *ids):
            tries.append(ids)
            with sql.transaction(own):
                for row_id in ids:
                    change = f"UPDATE {TABLE} SET attempts = attempts + 1 WHERE id = {row_id}"
                    sql.execute(own, change)
                    if row_id == ids[0] and tries.count(ids) == 1:
                        both_have_one.wait()

        def on_callers_connection(ids):
            connection.ensure_connection()
            Database().run(update, *ids)

        with ThreadPoolExecutor() as threads:
            list(threads.map(on_callers_connection, [(1, 2), (2, 1)]))
        return len(tries)

    assert tries > 2
    assert list(site.database.execute(f"SELECT attempts FROM {TABLE}")) == [(2,), (2,)]


@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_scoped_rows_are_rolled_back_with_the_write_that_holds_them(site, database):
    @site.run
    def _():
        with pytest.raises(ZeroDivisionError):
            store(row(1, "a"), row(2, "a"), before_commit=lambda: 1 / 0)

    assert (count(site, TABLE), count(site, "celery_safeguards_scope")) == (0, 0)


@pytest.mark.parametrize("database", ["postgres", "psycopg2"])
def test_a_batch_of_large_rows_is_stored_whole_and_once(site, database):
    @site.run
    def _():
        rows = [row(1), row(2)]
        for each in rows:
            each.message.body = bytes(range(256)) * 200
        store(*rows)
        store(*rows)

    found = site.database.execute(f"SELECT body FROM {TABLE}")
    assert [bytes(body) for (body,) in found] == [bytes(range(256)) * 200] * 2


def test_a_claim_that_is_repeated_late_leaves_an_ended_task_alone(site):
    """A task that began in an outage is claimed by whichever of several tries gets through."""

    @site.run
    def _():
        asked = Claim(row(1).message)
        ask = partial(lifecycle.claim, connection, "shop", lambda: "", asked)
        assert ask()
        assert lifecycle.report(connection, {1: asked.id}, Ending(State.SUCCEEDED), False)
        assert ask()

    assert site.database.execute(f"SELECT state FROM {TABLE}") == [("succeeded",)]


def test_a_change_of_some_rows_does_not_read_a_backlog_that_the_planner_has_not_seen(site):
    @site.run
    def read_by_change():
        def add(state, first):
            store(*(replace(row(n), state=state) for n in range(first, first + 2000)))

        def entries_read():
            read = "SELECT SUM(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class"
            return int(sql.fetch(connection, f"{read} WHERE relname ~ 'safeguards'")[0][0])

        add(State.SUCCEEDED, 100_000)
        sql.execute(connection, f"ALTER TABLE {TABLE} SET (autovacuum_enabled = false)")
        sql.execute(connection, f"ANALYZE {TABLE}")
        for number, state in enumerate([State.QUEUED, State.PAUSED, State.FAILED]):
            add(state, 1 + number * 2000)

        def revoke_ids(connection, ids):
            lifecycle.revoke_ids(connection, "shop", list(map(str, ids)))

        ids, found = [1, 2, 3, 2001, 2002, 4001], {}
        with transaction.atomic():
            for change, *arguments in [
                (lifecycle.hold, 7),
                (revoke_ids,),
                (lifecycle.let_go, 7, 0),
                (lifecycle.fail_missing, 2**62, "gone"),
                (lifecycle.resend, 0, 2**62),
                (lifecycle.hand_off, 2**62),
                (lifecycle.change_pause, 7),
                (lifecycle.resume,),
                (lifecycle.delete_failed,),
            ]:
                before = entries_read()
                change(connection, ids, *arguments)
                found[change.__name__] = entries_read() - before
        return found

    assert {name: count for name, count in read_by_change.items() if not 0 < count < 100} == {}


@pytest.mark.deployment(database="mysql", migrated=False)
def test_text_is_stored_and_compared_exactly_whatever_mysqls_defaults(site):
    site.database.execute("ALTER DATABASE CHARACTER SET latin1")
    site.manage("migrate", "celery_safeguards")

    @site.run
    def _():
        safeguards("pause", "job:Łódź🙂")
        for task_id in ("id", "id ", "ID"):
            tasks.quiet.apply_async(task_id=task_id)
        tasks.quiet.app.control.revoke("id")

    for table, name in (("pause", "scope"), ("history", "subject")):
        found = site.database.execute(f"SELECT {name} FROM celery_safeguards_{table}")
        assert found == [("job:Łódź🙂",)]
    assert site.database.execute(f"SELECT task_id FROM {TABLE} WHERE is_revoked") == [("id",)]
    printed = site.manage("sqlmigrate", "celery_safeguards", "0002").stdout
    assert f"ALTER TABLE {TABLE} CONVERT TO CHARACTER SET utf8mb4" in printed


def test_a_revoked_id_stops_another_queues_copy_though_its_claim_was_cut_short(site):
    @site.run
    def _():
        first = row(1)
        lifecycle.store(connection, "app", "", [first])
        assert lifecycle.claim(connection, "app", str, Claim(first.message))
        lifecycle.revoke_ids(connection, "app", ["1"])
        copy, write = replace(first.message, queue="other"), rows.write

        def write_and_die(*args, **kwargs):
            write(*args, **kwargs)
            raise SystemExit

        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(rows, "write", write_and_die)
            lifecycle.claim(connection, "app", str, Claim(copy))
        assert lifecycle.claim(connection, "app", str, again := Claim(copy))
        assert again.is_revoked
