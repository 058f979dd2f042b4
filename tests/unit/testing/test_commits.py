"""Under Django's `TestCase`. `test_databases` runs this module on the database servers too."""

import contextlib
import random

from django.db import IntegrityError, connection, transaction
from django.db.transaction import TransactionManagementError
from django.test import TestCase, TransactionTestCase

from celery_safeguards import immediately, revoke
from celery_safeguards.models import StoredMessage
from celery_safeguards.testing import CaptureTasksMixin, capture_tasks
from tests.project.models import Item
from tests.unit.testing.tasks import add, plain, sell


class Undo(Exception):
    pass


@contextlib.contextmanager
def rolled_back(using=None):
    with contextlib.suppress(Undo), transaction.atomic(using):
        yield
        raise Undo


class CommitCases(CaptureTasksMixin):
    databases = {"default", "other"}

    def enqueued(self):
        return [task.args[0] for task in self.captured_tasks.enqueued()]

    def test_a_task_waits_for_the_outermost_block(self):
        add.delay("outside")
        with transaction.atomic(durable=True):
            with transaction.atomic():
                add.delay("inner")
            plain.delay("plain")
            with immediately():
                add.delay("immediate")
            assert self.enqueued() == ["outside", "plain", "immediate"]

        assert self.enqueued() == ["outside", "plain", "immediate", "inner"]
        assert not StoredMessage.objects.exists()

    def test_callbacks_run_at_the_commit_in_their_order(self):
        with transaction.atomic():
            plain.delay_on_commit("first")
            add.delay("second")
            transaction.on_commit(lambda: plain.delay("third"))
        with rolled_back():
            plain.delay_on_commit("never")

        assert self.enqueued() == ["first", "second", "third"]

    def test_a_database_error_rolls_back_and_leaves_the_connection_usable(self):
        item = Item.objects.create()
        with self.assertRaises(IntegrityError), transaction.atomic():
            add.delay("never")
            Item.objects.create(pk=item.pk)
        with transaction.atomic():
            add.delay("later")

        assert self.enqueued() == ["later"]
        assert Item.objects.count() == 1

    def test_an_error_outside_a_block_spoils_no_later_query(self):
        item = Item.objects.create(name="first")
        with self.assertRaises(IntegrityError):
            Item.objects.create(pk=item.pk)

        assert Item.objects.count() == 1

    def test_a_task_waits_for_each_database(self):
        with rolled_back("other"), transaction.atomic():
            add.delay("never")
        with transaction.atomic("other"):
            with transaction.atomic():
                add.delay("both")
            assert self.enqueued() == []

        assert self.enqueued() == ["both"]

    def test_commits_by_hand(self):
        transaction.set_autocommit(False)
        add.delay("kept")
        transaction.commit()
        add.delay("never")
        transaction.rollback()
        transaction.set_autocommit(True)

        assert self.enqueued() == ["kept"]

    def test_cutoffs_follow_program_order_and_rollbacks(self):
        with transaction.atomic():
            sell.delay(1, "before")
            revoke("shop:1")
            sell.delay(1, "after")
        with rolled_back():
            revoke("shop:1")

        assert [task.state for task in self.captured_tasks.run()] == ["REVOKED", "SUCCESS"]

    def test_the_tasks_are_those_whose_rows_survive_in_random_programs(self):
        chance = random.Random(1)

        def program(depth):
            for _ in range(chance.randrange(1, 4)):
                if depth < 4 and chance.random() < 0.6:
                    with chance.choice([transaction.atomic, transaction.atomic, rolled_back])():
                        program(depth + 1)
                else:
                    name = str(chance.random())
                    Item.objects.create(name=name)
                    add.delay(name)

        for _ in range(20):
            program(0)

        assert self.enqueued() == list(Item.objects.order_by("pk").values_list("name", flat=True))
        assert len(self.enqueued()) > 30


class InsideTheTestsTransaction(CommitCases, TestCase):
    pass


class WithRealCommits(CommitCases, TransactionTestCase):
    """The same cases, which shows that the others are faithful."""


del CommitCases


class Isolation(TestCase):
    def test_nothing_is_really_committed(self):
        Item.objects.create(name="of the test")
        with capture_tasks(), transaction.atomic():
            sell.delay(1)
            Item.objects.create()
            connection.close()
        assert connection.in_atomic_block
        assert Item.objects.count() == 2

        self._rollback_atomics({"default": self.atomics["default"]})
        self.atomics.update(self._enter_atomics())

        assert Item.objects.count() == 0

    def test_it_cannot_begin_inside_the_codes_own_block(self):
        refusal = self.assertRaisesMessage(TransactionManagementError, "around the block")
        with transaction.atomic(), refusal, capture_tasks():
            pass
