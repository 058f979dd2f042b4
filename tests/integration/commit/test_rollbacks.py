"""A rollback drops exactly its own tasks, and a commit sends the rest."""

import contextlib
import functools
import random

import pytest
from celery import chord, group
from celery.exceptions import TaskRevokedError
from django.db import DatabaseError, IntegrityError, connection, transaction

from tests.integration.commit import tasks
from tests.integration.commit.helpers import all_that_ran, queued, rolled_back, rows
from tests.project import app
from tests.project.models import Item

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks])]


def nest_at_random(chance, depth, numbers):
    """Make calls in one block of nested ones. Returns those that no rollback has taken."""
    kept = []
    with transaction.atomic():
        for _ in range(chance.randrange(5)):
            step = chance.choice(["call", "call", "callback", "block", "savepoint"])
            if step == "call":
                kept.append(next(numbers))
                chance.choice([tasks.job, tasks.scoped, tasks.fleeting]).delay(kept[-1])
            elif step == "callback":
                transaction.on_commit(lambda: None)
            elif step == "block" and depth:
                kept += nest_at_random(chance, depth - 1, numbers)
            elif depth:
                savepoint = connection.savepoint()
                nest_at_random(chance, depth - 1, numbers)
                connection.savepoint_rollback(savepoint)
        if chance.random() < 0.25:
            transaction.set_rollback(True)
            return []
    return kept


@pytest.mark.parametrize(
    "database", ["postgres", "psycopg2", "pool", "pgbouncer", "mysql", "sqlite"]
)
def test_any_nesting_sends_what_was_not_rolled_back(site, database):
    @site.run
    def kept():
        chance, numbers = random.Random(3), iter(range(10**6))
        kept = []
        for turn in range(150):
            kept += nest_at_random(chance, 3, numbers)
            assert "commit" not in vars(connection)
            if turn % 20 == 0:
                connection.close()
        return kept

    assert len(kept) > 100
    assert rows(site) == []
    assert sorted(queued(site)) == kept


def test_a_transaction_that_fails_in_any_way_sends_nothing(site):
    @site.run
    def _():
        with transaction.atomic():  # PostgreSQL takes this COMMIT for a ROLLBACK.
            tasks.fleeting.delay("aborted, with no row")
            with contextlib.suppress(DatabaseError):
                connection.cursor().execute("SELECT 1 / 0")

        with transaction.atomic():
            tasks.job.delay("aborted")
            with contextlib.suppress(DatabaseError):
                connection.cursor().execute("SELECT 1 / 0")

        connection.cursor().execute(
            "CREATE TABLE late (n int UNIQUE DEFERRABLE INITIALLY DEFERRED)"
        )
        with pytest.raises(IntegrityError), transaction.atomic():
            tasks.job.delay("refused at the commit")
            connection.cursor().execute("INSERT INTO late VALUES (1), (1)")

        with transaction.atomic():
            tasks.job.delay("closed")
            connection.close()

        with transaction.atomic():
            tasks.job.delay("inner block with no savepoint")
            with contextlib.suppress(KeyError), transaction.atomic(savepoint=False):
                raise KeyError

        with transaction.atomic():
            tasks.job.delay("committed")

    assert (queued(site), rows(site)) == (["committed"], [])
    assert "had a query fail, and so rolled back: 1 tasks" in site.producer.logs()
    assert "was closed with no commit: 1 tasks" in site.producer.logs()


def test_callbacks_keep_their_place_and_cannot_cancel_a_task(site):
    @site.run
    def _():
        lengths = []

        def note_length():
            lengths.append(app.backend.client.llen("celery"))

        with transaction.atomic():
            transaction.on_commit(note_length)
            tasks.job.delay("a")
            tasks.job.delay("b")
            transaction.on_commit(note_length)
            tasks.job.delay("c")
            transaction.on_commit(note_length)
        assert lengths == [0, 2, 3]

        # Django fails to log a robust `partial`, which cancels the rest too.
        for robust in (False, True):
            with contextlib.suppress(ZeroDivisionError, AttributeError), transaction.atomic():
                transaction.on_commit(functools.partial(divmod, 1, 0), robust=robust)
                tasks.job.delay("durable")
                tasks.fleeting.delay("fleeting")

        def commit_another():
            with transaction.atomic():
                tasks.job.delay("from a callback")

        with transaction.atomic():
            transaction.on_commit(commit_another)
            tasks.job.delay("after that callback")

    assert rows(site) == []
    assert queued(site) == [
        *"abc",
        *["durable", "fleeting"] * 2,
        "from a callback",
        "after that callback",
    ]


def test_the_results_of_dropped_calls_do_not_hang(site):
    @site.run
    def _():
        with rolled_back():
            results = [
                tasks.job.delay(1),
                (tasks.add.s(1, 2) | tasks.add.s(3)).delay(),
                group(tasks.job.s(1), tasks.job.s(2)).delay(),
                chord([tasks.job.s(1), tasks.job.s(2)], tasks.total.s()).delay(),
                chord([tasks.job.s(1), tasks.job.s(2)])(tasks.total.s()),
            ]
        for result in results:
            with pytest.raises(TaskRevokedError, match="rolled back"):
                result.get(timeout=5)
        assert results[0].state == results[1].state == "REVOKED"

    assert queued(site) == []


@pytest.mark.deployment(backend="sqlite")
def test_a_dropped_chord_is_not_polled_for_ever(site):
    site.start_worker()

    @site.run
    def body():
        with rolled_back():
            chord([tasks.job.s(1), tasks.job.s(2)], tasks.total.s()).delay()
            # Nothing marks this body as safe, so the polling task has gone already.
            return chord([tasks.job.s(1), tasks.job.s(2)], tasks.plain.s()).delay()

    site.client.wait_for_state(body, "FAILURE")
    assert all_that_ran(site) == []
    assert site.ledger.values("total") == []


@pytest.mark.deployment(tasks=[tasks, "tests.integration.commit.locking"])
def test_a_rollback_leaves_no_lock_to_swallow_the_next_call(site):
    @site.run
    def _():
        from tests.integration.commit import locking

        for task in (locking.singleton, locking.queued_once):
            with rolled_back():
                task.delay(task.__name__)
            with transaction.atomic():
                with rolled_back():
                    task.delay(task.__name__)
                task.delay(task.__name__)
                task.delay(task.__name__)  # The lock does work.

        with rolled_back():
            locking.locked_in_the_database.delay("first")
        assert Item.objects.filter(name="unlocked").count() == 1

    assert queued(site) == ["singleton", "queued_once"]


def test_a_task_that_does_not_wait_still_waits_for_the_sake_of_its_later_steps(site):
    @site.run
    def _():
        with rolled_back():
            (tasks.hasty.si("before a task that waits") | tasks.job.si()).delay()
            (tasks.hasty.si("before one that does not") | tasks.hasty.si(0)).delay()

    assert queued(site) == ["before one that does not"]


def test_dropped_calls_are_not_among_their_parents_children(site):
    site.start_worker()

    @site.run
    def _():
        collected = tasks.undoing.delay().collect(timeout=20)
        assert [value for _, value in collected] == [None, "kept"]
