"""A transaction that commits without us commits with us."""

from contextlib import nullcontext

import pytest
from django.db import connection, transaction

from celery_safeguards import immediately, revoke
from tests.integration.commit.helpers import (
    TABLE,
    commit_call,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rows,
)
from tests.integration.stock import tasks
from tests.integration.stock.helpers import set_default
from tests.project import probes
from tests.project.models import Item
from tests.project.probes import pause_at
from tests.support.producer import ProducerDied

pytestmark = pytest.mark.deployment(tasks=[tasks])

NO_ROW = "cannot hold a task's row"


def items(site, table="project_item"):
    return site.database.execute(f"SELECT COUNT(*) FROM {table}")[0][0]


@pytest.mark.parametrize("database", ["postgres", "psycopg2"])
def test_under_a_tenants_search_path_the_row_is_still_written(site, database):
    site.database.execute(
        "CREATE SCHEMA tenant CREATE TABLE project_item (LIKE public.project_item INCLUDING ALL)"
    )

    @site.run
    def _():
        for count in (1, 2):
            with left_to_the_relay(), transaction.atomic():
                connection.cursor().execute("SET LOCAL search_path = tenant")
                Item.objects.create()
                revoke("campaign:2")
                for _ in range(count):
                    tasks.scoped.delay(1)

    assert (items(site, "tenant.project_item"), rows(site)) == (2, ["waiting"] * 3)
    assert "ERROR" not in site.producer.logs()


@pytest.mark.deployment(safeguards={"HOLD_AFTER": 1})
def test_under_a_role_with_no_right_to_our_tables_the_tasks_follow_the_commit(site):
    role = f"tenant_{site.broker.space}"
    site.database.execute(f"CREATE ROLE {role}; GRANT ALL ON project_item TO {role}")

    @site.run
    def _():
        for count in (1, 2):
            with transaction.atomic():
                connection.cursor().execute(f"SET LOCAL ROLE {role}")
                Item.objects.create()
                revoke("campaign:2")
                with immediately():
                    tasks.scoped.delay("at once")
                for _ in range(count):
                    tasks.scoped.apply_async(["after"], countdown=600)

    assert sorted(queued(site)) == ["after"] * 3 + ["at once"] * 2
    assert (items(site), items(site, "celery_safeguards_revocation")) == (2, 1)
    assert site.producer.logs().count(NO_ROW) == 1


@pytest.mark.parametrize(
    ("database", "statement"),
    [
        ("postgres", "SET default_transaction_read_only = on"),
        ("mysql", "SET SESSION TRANSACTION READ ONLY"),
        ("sqlite", "PRAGMA query_only = 1"),
    ],
)
def test_a_request_that_only_reads_works_on_a_read_only_database(site, database, statement):
    @site.run
    def _():
        connection.cursor().execute(statement)
        for number in range(2):
            with transaction.atomic():
                Item.objects.count()
                tasks.scoped.delay_on_commit(number)

    assert (queued(site), site.producer.logs().count(NO_ROW)) == ([0, 1], 1)


def test_a_row_that_is_refused_does_not_hide_the_commits_own_error(site):
    site.database.execute("CREATE TABLE late (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    site.database.execute(f"ALTER TABLE {TABLE} ADD CHECK (queue <> 'celery')")

    def commit(ids):
        with transaction.atomic():
            connection.cursor().execute(f"INSERT INTO late VALUES {ids}")
            tasks.job.delay(ids)

    with pytest.raises(Exception, match="late_id"):
        site.run(commit, "(1), (1)")
    site.run(commit, "(2)")
    assert (site.database.execute("SELECT id FROM late"), queued(site)) == ([(2,)], ["(2)"])


@pytest.mark.parametrize("reader", ["relay", "caller", "status"])
def test_our_queries_cause_no_serialization_failure(site, reader):
    """Our row makes a reader a writer. With a reader of our table, that would close a cycle."""
    set_default(site, "default_transaction_isolation", "serializable")
    site.database.execute("INSERT INTO project_item VALUES (1, '', '', 0); ANALYZE")

    def read_and_send():
        with transaction.atomic():
            Item.objects.get(pk=1)
            tasks.job.delay("first")
            pause_at("commit")

    other = site.start_producer()
    with site.hold("commit") as gate:
        site.producer.begin(read_and_send)
        gate.wait_for_arrival()
        site.database.execute("UPDATE project_item SET value = 1")
        if reader == "status":
            site.manage("safeguards", "status")
        else:
            other.run(relay_until_idle if reader == "relay" else lambda: commit_call(tasks.job))
    site.producer.result()
    assert NO_ROW not in site.producer.logs()
    assert site.client.queue_length() == 1 + (reader == "caller")


@pytest.mark.parametrize("level", ["'repeatable read'", "serializable"])
@pytest.mark.parametrize("crashes", [False, True])
def test_a_revocation_commits_beside_another_of_the_same_scope(site, level, crashes):
    set_default(site, "default_transaction_isolation", level)

    def overtaken():
        with transaction.atomic():
            if crashes:
                transaction.on_commit(probes.die)
            Item.objects.create()
            probes.pause_at("snapshot")
            revoke("campaign:1")

    other = site.start_producer()
    with site.hold("snapshot") as gate:
        site.producer.begin(overtaken)
        gate.wait_for_arrival()
        other.run(revoke, "campaign:1")
        between = other.run(lambda: tasks.scoped.delay(1))
    with pytest.raises(ProducerDied) if crashes else nullcontext():
        site.producer.result()

    assert other.run(lambda: Item.objects.count()) == 1
    count = site.database.execute("SELECT COUNT(*) FROM celery_safeguards_revocation")
    assert count == [(2 if crashes else 1,)]
    site.start_worker(pool="solo")
    site.client.wait_for_state(between, "REVOKED")
