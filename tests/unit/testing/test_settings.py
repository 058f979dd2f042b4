"""The project's own Celery settings are set aside while tasks are captured, and only then."""

import pytest
from celery import Celery
from django.db import transaction
from django.db.transaction import TransactionManagementError

from celery_safeguards import safe_task
from celery_safeguards.testing import capture_tasks

pytestmark = [
    pytest.mark.corner,
    pytest.mark.filterwarnings("error::celery.exceptions.AlwaysEagerIgnored"),
]


def app_with(**settings):
    app = Celery(set_as_current=False)
    app.conf.update(settings)
    return app


@safe_task(name="double")
def double(x):
    return 2 * x


@pytest.mark.parametrize(
    "settings",
    [
        {"broker_url": "no-such-transport://", "result_backend": "no-such-backend://"},
        {"task_always_eager": True},
        {"task_protocol": 1},
        {"task_serializer": "pickle", "accept_content": ["pickle"]},
        {"task_send_sent_event": True},
        {"task_default_exchange_type": "topic"},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_tasks_are_captured_and_run(captured_tasks, settings):
    task = app_with(**settings).tasks["double"]
    with transaction.atomic():
        task.delay(1)
    task.app.send_task("double", [2])

    assert [(ran.queue, ran.result) for ran in captured_tasks.run()] == [
        ("celery", 2),
        ("celery", 4),
    ]


@pytest.mark.django_db
def test_all_is_as_before_afterwards():
    app = app_with(task_always_eager=True, broker_url="memory://", result_backend="cache+memory://")
    before = app.backend, app.pool, app.producer_pool
    with capture_tasks() as captured:
        app.tasks["double"].delay(1)

    assert app.tasks["double"].delay(2).get() == 4
    assert (app.backend, app.pool, app.producer_pool) == before
    assert [task.args for task in captured.enqueued()] == [(1,)]
    with pytest.raises(RuntimeError, match="inside the `with capture_tasks"):
        captured.run()


def test_a_task_with_no_scope_needs_no_database():
    with capture_tasks() as captured:
        double.delay(4)

        assert captured.run()[0].result == 8


def test_a_test_transaction_that_begins_later_is_refused(django_db_setup, django_db_blocker):
    as_test_case_does = transaction.atomic()
    as_test_case_does._from_testcase = True
    with (
        django_db_blocker.unblock(),
        capture_tasks(),
        as_test_case_does,
        pytest.raises(TransactionManagementError, match="depends on `db`"),
    ):
        double.delay(1)
