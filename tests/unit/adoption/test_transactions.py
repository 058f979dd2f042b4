"""`ALL_TASKS="warn"`: tasks that are sent inside a transaction."""

from contextlib import contextmanager, suppress

import pytest
from celery import group
from celery.exceptions import TimeoutError
from django.contrib.admin.models import LogEntry
from django.core.handlers.base import BaseHandler
from django.db import IntegrityError, connection, transaction
from django.db.transaction import atomic
from django.utils.functional import SimpleLazyObject
from django.views import View

from celery_safeguards import immediately
from celery_safeguards.producer import findings, frames
from celery_safeguards.testing import capture_tasks
from tests.project import app
from tests.unit.adoption import tasks

pytestmark = [pytest.mark.corner, pytest.mark.django_db]


@pytest.fixture(autouse=True)
def warn(settings, found):
    settings.CELERY_SAFEGUARDS = {"ALL_TASKS": "warn"}
    yield
    app.control.purge()


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setitem(app.conf, "CELERY_TASK_ALWAYS_EAGER", True)


def dispatch(task, *args):
    return send(task.si(*args), user=SimpleLazyObject(pytest.fail))


def send(signature, user):
    return signature.apply_async()  # [helper]


def by_name(**options):
    app.send_task(options["name"])  # [by name]


def in_background(task):
    def wrapper(*args):
        task.delay(*args)  # [wrapper]

    return wrapper


def test_the_caller_behind_a_helper_is_named_once(found):
    for _ in range(2):
        with atomic():  # [block]
            tasks.plain.delay("secret")  # [direct]
            dispatch(tasks.plain, "secret")  # [first]
            dispatch(tasks.plain)  # [second]
            by_name(name="foreign")  # [third]
            in_background(tasks.other)()  # [fourth]

    assert [text.removesuffix(" inside the atomic block at [block]") for _, text in found()] == [
        "[direct] sends task plain",
        "[first] sends task plain through [helper]",
        "[second] sends task plain through [helper]",
        "[third] sends task foreign through [by name]",
        "[fourth] sends task other through [wrapper]",
    ]


def test_each_way_of_opening_a_block_is_named(found, monkeypatch):
    def notify():
        tasks.plain.delay()

    @contextmanager
    def traced():
        with atomic():
            yield

    @traced()  # [decorated]
    def decorated():
        with atomic():
            notify()

    class Checkout(View):
        def dispatch(self, request):
            notify()

    with traced():  # [manager]
        notify()
    decorated()
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    BaseHandler().make_view_atomic(Checkout.as_view())(None)

    blocks = [text.partition("atomic block at ")[2] for _, text in found()]
    assert blocks == ["[manager]", "[decorated]", "test_transactions.Checkout"]


def outcomes(found):
    return [(kind, text.split()[0]) for kind, text in found() if kind != "IN_TRANSACTION"]


@pytest.mark.parametrize(
    "is_real", [False, pytest.param(True, marks=pytest.mark.django_db(transaction=True))]
)
def test_a_rollback_is_reported_for_the_calls_that_it_would_drop(found, is_real):
    assert connection.in_atomic_block is not is_real
    with atomic():
        tasks.plain.delay()
        with suppress(KeyError), atomic():
            tasks.plain.delay()  # [savepoint]
            raise KeyError
    with atomic():
        with atomic():
            tasks.plain.delay()  # [outer]
        transaction.set_rollback(True)

    assert outcomes(found) == [("ROLLED_BACK", "[savepoint]"), ("ROLLED_BACK", "[outer]")]
    summary = findings.summary()
    assert "found 3 call site(s)" in summary
    assert summary.count("sends task") == 3


@pytest.mark.django_db(transaction=True)
def test_a_commit_that_fails_is_a_rollback_and_a_callback_that_fails_is_not(found):
    with pytest.raises(IntegrityError), atomic():
        tasks.plain.delay()  # [refused]
        LogEntry.objects.create(user_id=404, action_flag=1)
    with pytest.raises(ZeroDivisionError), atomic():
        tasks.plain.delay()
        transaction.on_commit(lambda: 1 / 0)

    assert outcomes(found) == [("ROLLED_BACK", "[refused]")]


@pytest.mark.parametrize("is_eager", [False, True])
def test_only_a_wait_inside_the_transaction_is_reported(found, is_eager, request):
    if is_eager:
        request.getfixturevalue("eager")
    with atomic():
        later = tasks.plain.delay()
        with atomic():
            single = tasks.plain.delay()  # [single]
        chained = (tasks.plain.s() | tasks.other.s()).delay()  # [chain]
        grouped = group(tasks.plain.s(), tasks.plain.s()).delay()  # [group]
        for result in (single, chained, grouped):
            with suppress(TimeoutError):
                result.get(timeout=0.01, interval=0.01)
    with atomic(), suppress(TimeoutError):
        later.get(timeout=0.01, interval=0.01)

    assert outcomes(found) == [("WAITED_FOR", name) for name in ("[single]", "[chain]", "[group]")]


def test_calls_that_all_tasks_would_not_change_are_not_reported(found):
    tasks.plain.delay()  # The test's own transaction does not count.
    with capture_tasks() as captured, atomic():
        tasks.safe.delay()
        tasks.at_once.delay()
        (tasks.plain.s() | tasks.safe.s()).delay()
        with immediately():
            tasks.plain.delay()

    assert (found(), len(captured.enqueued())) == ([], 4)


def test_an_eager_body_is_in_its_own_blocks_alone(found, eager):
    with atomic():  # [block]
        tasks.parent.delay()  # [call]
    tasks.atomic_parent.delay()

    assert [text for _, text in found()] == [
        "[call] sends task parent inside the atomic block at [block]",
        "[body's call] sends task plain inside the atomic block at [body's block]",
    ]


def test_a_retry_is_not_reported(found):
    with capture_tasks() as captured:
        tasks.atomic_parent.delay()
        assert [task.state for task in captured.run()] == ["RETRY", "SUCCESS", "SUCCESS"]

    assert [text.partition(" inside")[0] for _, text in found()] == [
        "[body's call] sends task plain"
    ]


@pytest.mark.django_db(transaction=True)
def test_with_autocommit_off_there_is_no_block_to_name(found):
    transaction.set_autocommit(False)
    try:
        tasks.plain.delay()  # [call]
    finally:
        transaction.set_autocommit(True)

    assert found() == [("IN_TRANSACTION", "[call] sends task plain inside a transaction")]


def test_a_fault_in_the_report_does_not_stop_the_task(monkeypatch, caplog):
    monkeypatch.setattr(frames, "line_of", None)
    with capture_tasks() as captured, atomic():
        tasks.plain.delay()
        captured.assert_enqueued(tasks.plain)

    assert "Unexpected TypeError in the report of a call site" in caplog.text
