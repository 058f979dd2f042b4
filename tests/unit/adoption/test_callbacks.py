"""Tasks that are sent from `on_commit` callbacks."""

import unittest
from functools import partial

import pytest
from django import test
from django.db import transaction
from django.db.transaction import atomic, on_commit
from django.utils.functional import SimpleLazyObject

from celery_safeguards import immediately
from celery_safeguards.testing import capture_tasks
from tests.project import app
from tests.unit.adoption import tasks

pytestmark = [pytest.mark.corner, pytest.mark.django_db]


@pytest.fixture(params=[True, "warn"])
def mode(request, settings, found):
    settings.CELERY_SAFEGUARDS = {"ALL_TASKS": request.param}
    return request.param


@pytest.fixture
def captured(mode):
    with capture_tasks() as captured:
        yield captured


def named():  # [named]
    with atomic():  # It clears the flag by which Django knows that callbacks are running.
        pass
    tasks.plain.delay("secret")


class Callable:
    def __call__(self):  # [object]
        tasks.safe.delay()


def test_each_kind_of_callback_is_reported_once(captured, found):
    @atomic  # [decorated]
    def decorated():
        on_commit(tasks.other.s().delay)

    for task in (tasks.plain, tasks.other):
        with atomic():  # [block]
            on_commit(lambda task=task: task.delay("secret"))  # [lambda]
            on_commit(named, robust=True)
            on_commit(Callable())
            on_commit(partial(tasks.plain.apply_async, ["secret"]))
            on_commit(tasks.safe.delay)
            on_commit(partial(app.send_task, "foreign\n"))
        decorated()

    sends, gives = "is an on_commit callback that sends", "gives on_commit a method or a partial of"
    assert found() == [
        ("CALLBACK", f"[lambda] {sends} a task, such as plain"),
        ("CALLBACK", f"[named] {sends} task plain, as after the block at [block]"),
        ("CALLBACK", f"[object] {sends} task safe, as after the block at [block]"),
        ("CALLBACK", f"The atomic block at [block] {gives} task plain"),
        ("CALLBACK", f"The atomic block at [block] {gives} task safe"),
        ("CALLBACK", f"The atomic block at [block] {gives} task foreign\\n"),
        ("CALLBACK", f"The atomic block at [decorated] {gives} task other"),
    ]
    assert len(captured.enqueued()) == 14


def test_a_base_class_is_reported_once_for_all_its_tasks(captured, found):
    for task in tasks.based:
        with atomic():
            task.delay()

    sends = "of a task class sends from an on_commit callback, such as task"
    assert found() == [
        ("BASE_CLASS", f"[lambda base] {sends} based0"),
        ("BASE_CLASS", f"[partial base] {sends} based1"),
    ]


def test_delay_on_commit_needs_no_edit(captured, found, mode):
    with atomic():
        tasks.plain.delay_on_commit()  # [delay]
        tasks.plain.apply_async_on_commit()  # [apply]
        tasks.safe.delay_on_commit()
        tasks.at_once.delay_on_commit()
    tasks.other.delay_on_commit()

    listed = [
        ("ON_COMMIT_METHOD", "[delay] sends task plain with delay_on_commit"),
        ("ON_COMMIT_METHOD", "[apply] sends task plain with apply_async_on_commit"),
    ]
    assert found() == (listed if mode == "warn" else [])
    assert len(captured.enqueued()) == 5


def test_calls_that_the_edit_would_not_help_are_not_reported(captured, found):
    on_commit(tasks.plain.delay)  # With no transaction, it is a plain call.
    with atomic():
        on_commit(tasks.at_once.delay)
        on_commit(tasks.fragile.delay)
        on_commit(immediately()(lambda: tasks.plain.delay()))

    assert (found(), len(captured.enqueued())) == ([], 4)


def test_our_own_callbacks_are_not_reported(captured, found, monkeypatch):
    with atomic():
        tasks.safe.delay()
        [hook] = transaction.get_connection().run_on_commit[-1][1].hooks
        # As a receiver of one of our signals may.
        monkeypatch.setattr(type(hook), "after_commit", lambda *_: tasks.plain.delay())

    assert (found(), [task.name for task in captured.enqueued()]) == ([], ["plain"])


def test_under_test_case_the_callbacks_that_a_test_runs_are_reported(
    mode, found, django_capture_on_commit_callbacks, monkeypatch
):
    monkeypatch.setitem(app.conf, "CELERY_TASK_ALWAYS_EAGER", True)
    for _ in range(2):
        with django_capture_on_commit_callbacks(execute=True) as callbacks:
            on_commit(lambda: tasks.parent.delay())  # [lambda]
            on_commit(tasks.parent.delay)
            tasks.other.delay_on_commit()
        assert len(callbacks) == 3

    assert found() == [
        ("CALLBACK", "[lambda] is an on_commit callback that sends a task, such as parent"),
        ("CALLBACK", "Code under test gives on_commit a method or a partial of task parent"),
    ]


def test_under_test_case_warn_reads_the_callbacks_that_never_run(settings, found):
    settings.CELERY_SAFEGUARDS = {"ALL_TASKS": "warn"}

    def in_immediately():
        with immediately():
            tasks.plain.delay()

    class Existing(test.TestCase):
        def runTest(self):
            task, user = tasks.other, SimpleLazyObject(pytest.fail)
            on_commit(lambda: task.delay(user))  # [lambda]
            on_commit(named)
            on_commit(partial(tasks.safe.delay, 1))
            tasks.based[0].delay()
            tasks.based[1].delay()
            on_commit(lambda: tasks.at_once.delay())
            on_commit(lambda: print(tasks.plain.name))
            on_commit(in_immediately)
            tasks.plain.delay_on_commit()

    outcome = unittest.TestResult()
    Existing()(outcome)

    assert (outcome.testsRun, outcome.errors, outcome.failures) == (1, [], [])
    sends = "of a task class sends from an on_commit callback, such as task"
    assert [text for _, text in found()] == [
        "[lambda] is an on_commit callback that sends a task, such as other",
        "[named] is an on_commit callback that sends task plain",
        "Code under test gives on_commit a method or a partial of task safe",
        f"[lambda base] {sends} based0",
        f"[partial base] {sends} based1",
    ]


def test_without_all_tasks_nothing_is_reported(found):
    with capture_tasks() as captured, atomic():
        on_commit(named)
        tasks.plain.delay()

    assert (found(), len(captured.enqueued())) == ([], 2)
