"""Several databases, replicas, missing tables, and SQLite's single writer."""

import pytest
from django.db import connections, transaction

from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    TABLE,
    all_that_ran,
    commit_call,
    queued,
    rolled_back,
    rows,
)
from tests.project import app
from tests.project.models import Item
from tests.project.probes import die
from tests.support.producer import ProducerDied

pytestmark = pytest.mark.deployment(tasks=[tasks])


class ToTheReplica:
    def db_for_read(self, model, **hints):
        return "replica"

    db_for_write = db_for_read

    def allow_migrate(self, db, app_label, **hints):
        return db != "replica"


@pytest.mark.deployment(aliases=["other"], safeguards={"RELAY_AFTER": 1})
@pytest.mark.parametrize("database", ["postgres", "sqlite"])
def test_a_task_waits_for_every_open_transaction(site, database):
    @site.run
    def _():
        for outer, inner in [("default", "other"), ("other", "default")]:
            with rolled_back(outer), transaction.atomic(inner):
                tasks.job.delay("outer rolled back")
            with transaction.atomic(outer), rolled_back(inner):
                tasks.job.delay("inner rolled back")
            with transaction.atomic(outer), rolled_back(outer), transaction.atomic(inner):
                tasks.job.delay("savepoint rolled back")
            before = app.backend.client.llen("celery")
            with transaction.atomic(outer):
                with transaction.atomic(inner):
                    tasks.scoped.delay("both")
                assert app.backend.client.llen("celery") == before
            with transaction.atomic(outer):
                tasks.job.delay("before the inner began")
                with rolled_back(inner):
                    pass

    assert queued(site) == ["both", "before the inner began"] * 2
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            with transaction.atomic("other"), transaction.atomic():
                transaction.on_commit(die, "other")
                tasks.scoped.delay("orphan")

    assert (rows(site), rows(site, alias="other")) == ([], ["waiting"])
    site.start_worker(pool="solo")
    site.ledger.wait_for("ran", value="orphan")


@pytest.mark.deployment(
    aliases=["replica", "unrouted"],
    safeguards={"RELAY_AFTER": 1},
    settings={"DATABASE_ROUTERS": [f"{__name__}.ToTheReplica"]},
)
def test_routers_and_replicas_get_none_of_our_queries(site):
    for alias in ("replica", "unrouted"):
        name = site.database.names[alias]
        site.database.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")

    @site.run
    def _():
        commit_call(tasks.scoped, "main")
        assert connections["replica"].connection is None
        for alias in ("replica", "unrouted"):
            with transaction.atomic(alias):
                tasks.scoped.delay(alias)

    with pytest.raises(ProducerDied):

        @site.run
        def _():
            with transaction.atomic():
                transaction.on_commit(die)
                tasks.scoped.delay("orphan")

    site.start_worker(pool="solo")
    assert all_that_ran(site) == ["main", "orphan", "replica", "unrouted"]
    assert "Database 'replica' takes no celery_safeguards rows" in site.producer.logs()


@pytest.mark.deployment(migrated=False)
@pytest.mark.parametrize("database", ["postgres", "mysql", "sqlite"])
def test_code_deployed_before_migrate_still_sends(site, database):
    @site.run
    def _():
        with rolled_back():
            tasks.job.delay("rolled back")
        for task in (tasks.job, tasks.scoped):
            with transaction.atomic():
                task.delay("inside")
                Item.objects.create()
        tasks.scoped.delay("outside")
        assert Item.objects.count() == 2

    assert queued(site) == ["inside", "inside", "outside"]
    advice = "ERROR] Database 'default' has no celery_safeguards tables. Run `manage.py migrate"
    assert site.producer.logs().count(advice) == 1

    site.manage("migrate", "celery_safeguards")
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            with transaction.atomic():
                transaction.on_commit(die)
                tasks.job.delay("durable now")

    assert rows(site) == ["waiting"]


def test_a_dropped_table_fails_no_transaction(site):
    site.run(lambda: commit_call(tasks.job, "before"))
    site.database.execute(f"DROP TABLE {TABLE}")
    site.run(lambda: [commit_call(tasks.job, "after") for _ in range(2)])
    assert queued(site) == ["before", "after", "after"]


@pytest.mark.deployment(database="sqlite")
def test_sqlite_with_concurrent_writers(site):
    def write_or_read(name):
        for number in range(40):
            with transaction.atomic():
                # After a read, SQLite refuses a write at once if another is under way.
                Item.objects.count() if number % 2 else Item.objects.create()
                tasks.scoped.delay(f"{name} {number}")

    site.start_worker()
    producers = {name: site.start_producer() for name in "abc"}
    for name, producer in producers.items():
        producer.begin(write_or_read, name)
    for producer in producers.values():
        producer.result()
    site.ledger.wait_for("ran", 120)  # A locked database sends some back to their queue.
    assert all_that_ran(site) == sorted(f"{name} {n}" for name in "abc" for n in range(40))
