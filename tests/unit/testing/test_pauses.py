"""Pauses and skips where no worker runs: among captured tasks, and in eager mode."""

import pytest
from django.db import transaction

from celery_safeguards import pause, pending, resume, revoke
from tests.project import app
from tests.project.models import Item
from tests.unit.testing.tasks import add, count_own, decline, sell


def states(ran):
    return [task.state for task in ran]


def sold():
    return list(Item.objects.order_by("id").values_list("name", flat=True))


def test_a_paused_task_waits_for_its_own_scopes_resume(captured_tasks):
    sell.delay(1, "first"), sell.delay(2, "doomed"), sell.delay(1, "second")
    pause("shop:1", "shop:2")
    assert states(captured_tasks.run()) == ["PAUSED"] * 3
    assert pending("shop:1") == 2 and not captured_tasks.enqueued()

    with transaction.atomic():
        resume("shop:1")
        assert not captured_tasks.enqueued()
    assert states(captured_tasks.run()) == ["SUCCESS"] * 2 and sold() == ["first", "second"]

    revoke("shop:2")
    assert states(captured_tasks.run()) == ["REVOKED"]
    assert pending("shop:1") == pending("shop:2") == len(captured_tasks.paused) == 0


def test_a_skip_and_a_revoked_id_end_with_their_reasons(captured_tasks):
    last = (decline.si("sold out") | add.si(1)).delay()
    add.delay(2).revoke()

    ran = captured_tasks.run()

    assert states(ran) == ["REVOKED"] * 2 and last.state == "REVOKED"
    assert [str(task.result) for task in ran] == ["sold out", "its id was revoked through Celery"]


@pytest.mark.django_db(transaction=True)
def test_eager_tasks_wait_for_the_resume_too(monkeypatch):
    monkeypatch.setitem(app.conf, "task_always_eager", True)
    pause("shop:1", "shop:2")
    sell.delay(1, "waits"), sell.delay(2, "doomed"), sell.delay(3, "runs")
    revoke("shop:2")
    assert sold() == ["runs"]

    resume("shop:1")

    assert sold() == ["runs", "waits"]
    assert decline.delay("sold out").state == "REVOKED"


@pytest.mark.parametrize("call", [pause, resume, pending])
@pytest.mark.parametrize(
    ("scope", "error"), [(7, TypeError), (" ", ValueError), (["a"], TypeError)]
)
def test_what_is_no_scope_is_refused(call, scope, error):
    with pytest.raises(error, match="A scope"):
        call(scope)


def test_forever_takes_no_cutoff():
    with pytest.raises(TypeError, match="not both"):
        revoke("shop:1", created_before=1, forever=True)
    with pytest.raises(TypeError, match="True or False"):
        revoke("shop:1", forever="no")


def test_a_running_task_is_pending_to_itself(captured_tasks):
    count_own.delay(1)
    assert [task.result for task in captured_tasks.run()] == [1]


@pytest.mark.django_db
def test_pending_leaves_alone_a_database_that_the_test_may_not_use():
    assert pending("shop:1") == 0
