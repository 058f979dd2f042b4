"""A project's own tests: `TestCase`, and eager mode."""

import unittest

import pytest
from asgiref.sync import async_to_sync
from celery import Task, chord, group
from celery.exceptions import TaskRevokedError
from django import test
from django.db import transaction
from kombu.exceptions import EncodeError

from celery_safeguards import immediately
from celery_safeguards.message import HEADER
from tests.integration.commit import tasks
from tests.integration.commit.helpers import rolled_back, rows, take_all
from tests.project.models import Item

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks], database="sqlite")]

eager = pytest.mark.deployment(celery={"task_always_eager": True})


def run_under_test_case():
    class Existing(test.TestCase):
        def test_it(self):
            async def from_async():
                tasks.scoped.delay("async")

            tasks.scoped.delay("plain")
            with rolled_back():
                tasks.job.delay("in a block")
            async_to_sync(from_async)()
            with self.captureOnCommitCallbacks(execute=True) as callbacks:
                tasks.job.delay_on_commit("captured")
                tasks.job.delay("before the captured")
            assert len(callbacks) == 1

    outcome = unittest.TestResult()
    unittest.TestSuite([Existing("test_it")]).run(outcome)
    assert (outcome.testsRun, outcome.errors, outcome.failures) == (1, [], [])


AS_IN_STOCK_CELERY = ["plain", "in a block", "async", "before the captured", "captured"]


def test_under_test_case_tasks_are_sent_as_in_stock_celery(site):
    site.run(run_under_test_case)
    messages = take_all(site.client.app)
    assert [message.payload[0][0] for message in messages] == AS_IN_STOCK_CELERY
    assert not any(HEADER in message.headers for message in messages)


@eager
def test_under_test_case_eager_tasks_run_at_once(site):
    site.run(run_under_test_case)
    assert site.ledger.values("ran") == AS_IN_STOCK_CELERY


@eager
def test_in_eager_mode_a_task_runs_after_the_commit(site):
    def call_all(value):
        return [
            tasks.job.delay(value),
            (tasks.add.s(1, 2) | tasks.add.s(3)).delay(),
            group(tasks.add.s(1, 2), tasks.add.s(3, 4)).delay(),
            chord([tasks.add.s(1, 2), tasks.add.s(3, 4)], tasks.total.s()).delay(),
        ]

    @site.run
    def _():
        with rolled_back():
            dropped = call_all("rolled back")
            with immediately():
                assert tasks.job.delay("immediate").get() == "immediate"
        for result in dropped:
            with pytest.raises(TaskRevokedError):
                result.get()

        value = ["at the call"]
        with transaction.atomic():
            results = call_all(value)
            value[0] = "changed"
            tasks.look_up.delay("later")
            Item.objects.create(name="later")
            with pytest.raises(EncodeError):
                tasks.job.delay(object())
            with pytest.raises(RuntimeError, match=r"immediately\(\)"):
                results[0].get()
        assert [result.get() for result in results] == [["at the call"], 6, [3, 7], 10]

    assert site.ledger.values("ran") == ["immediate", ["at the call"]]
    assert (site.ledger.values("found"), site.ledger.values("total")) == ([True], [10])
    assert (take_all(site.client.app), rows(site)) == ([], [])


@eager
def test_in_eager_mode_a_tasks_own_apply_does_not_make_it_early(site):
    @site.run
    def _():
        def apply(task, args=None, kwargs=None, link=None, link_error=None, **options):
            return Task.apply(task, args, kwargs, link, link_error, **options)

        tasks.job.__class__.apply = apply
        with rolled_back():
            tasks.job.delay("rolled back")
            tasks.job.apply(["applied"])
        with transaction.atomic():
            tasks.job.delay("committed")

    assert site.ledger.values("ran") == ["applied", "committed"]


@eager
def test_in_eager_mode_a_waiting_workflows_result_has_its_final_type_and_ids(site):
    @site.run
    def _():
        members = group(tasks.add.s(1, 2), tasks.add.s(3, 4) | tasks.add.s(5))
        with transaction.atomic():
            job = members.delay()
            job.save()
            chained = (tasks.add.s(1, 2) | tasks.add.s(3)).apply_async(task_id="mine")
            summed = chord([tasks.add.s(1, 2)] * 2, tasks.total.s()).delay()
            results = [job, *job.results, chained, summed]
            ids = [result.id for result in results]
            assert (len(job), job.completed_count(), chained.id) == (2, 0, "mine")
        assert [result.get() for result in results] == [[3, 12], 3, 12, 6, 6]
        assert [result.id for result in results] == ids
        assert [member.id for member in members.tasks] == [None, None]


@eager
def test_in_eager_mode_immediately_escapes_the_callers_transaction_alone(site):
    @site.run
    def _():
        with immediately():
            tasks.undoing.delay().get()
        with rolled_back(), immediately():
            tasks.delegate.delay("child of an immediate task")

    assert site.ledger.values("ran") == ["kept", "child of an immediate task"]


@eager
def test_in_eager_mode_a_chain_that_raises_at_the_commit_has_failed(site):
    @site.run
    def _():
        with pytest.raises(TypeError), transaction.atomic():
            result = (tasks.add.s(1, "text") | tasks.add.s(3)).delay()
        assert (result.state, type(result.result)) == ("FAILURE", TypeError)


@eager
def test_a_scoped_eager_task_runs_in_a_test_that_may_not_use_the_database(site):
    @site.run
    def _():
        class Existing(test.SimpleTestCase):
            def test_it(self):
                tasks.scoped.delay("ran").get()

        outcome = unittest.TestResult()
        unittest.TestSuite([Existing("test_it")]).run(outcome)
        assert (outcome.testsRun, outcome.errors, outcome.failures) == (1, [], [])

    assert site.ledger.values("ran") == ["ran"]
