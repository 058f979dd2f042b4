"""With `task_always_eager`, a workflow's members and callbacks obey cutoffs and pauses."""

import pytest
from celery import chain, chord, group, shared_task
from celery.exceptions import TaskRevokedError
from django.db import transaction

from celery_safeguards import Skip, pause, resume, revoke, safe_task
from tests.project import app

pytestmark = pytest.mark.django_db(transaction=True)
ran = []


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setitem(app.conf, "task_always_eager", True)
    ran.clear()


@safe_task(scope="shop:{shop}")
def step(value=None, *, shop):
    ran.append(shop)
    return [value, shop]


@safe_task(scope="shop:{shop}")
def in_shop(shop):
    ran.append(shop)


@safe_task(scope="shop:{shop}", bind=True)
def flaky(self, shop):
    ran.append(f"try {self.request.retries}")
    if not self.request.retries:
        raise self.retry()


@shared_task(bind=True)
def headers(self):
    return self.request.headers


@shared_task
def act(action, value=None):
    ran.append(action)
    if action in ("revoke", "revoke and fail"):
        revoke(f"shop:{value}")
    if action in ("fail", "revoke and fail"):
        raise TaskRevokedError("of its own")
    if action == "skip":
        raise Skip("sold out")
    if action == "resume":
        resume(f"shop:{value}")
    if action == "call":
        revoke(f"shop:{value}")
        flaky.delay(value)
    if action == "apply":
        step.apply(kwargs={"shop": value})
    return value


def test_a_skipped_member_ends_its_own_chain_or_chord_and_no_other():
    with transaction.atomic():
        result = group(
            step.s(shop=1) | step.s(shop=2) | step.s(shop=3),
            chord([step.s(shop=2), step.s(shop=4)], step.s(shop=5)),
            act.si("skip") | step.s(shop=6),
            step.s(shop=7) | step.s(shop=8),
        ).delay()
        revoke("shop:2")

    assert ran == [1, 4, "skip", 7, 8]
    assert [each.state for each in result.results] == ["REVOKED"] * 3 + ["SUCCESS"]
    with pytest.raises(TaskRevokedError, match="shop:2"):
        result.get()


def test_a_member_counts_as_created_with_its_workflow():
    revoke("shop:1")
    assert (act.si("return", 1) | in_shop.s()).delay().state == "SUCCESS"
    assert (act.si("revoke", 1) | in_shop.s()).delay().state == "REVOKED"
    assert ran == ["return", 1, "revoke"]


def test_callbacks_and_errbacks_are_skipped():
    with transaction.atomic():
        act.apply_async(["return"], link=step.s(shop=1))
        revoke("shop:1")
    act.apply_async(["revoke", 2], link=[step.s(shop=2), step.s(shop=3)])
    act.apply_async(["revoke and fail", 4], link_error=[in_shop.si(4), in_shop.si(5)])
    assert ran == ["return", "revoke", 3, "revoke and fail", 5]


def test_a_paused_member_holds_what_follows_it_and_nothing_runs_twice():
    pause("shop:2", "shop:3")
    header = [step.s(shop=1) | step.s(shop=2) | step.s(shop=3), step.s(shop=4)]
    result = chord(header, step.s(shop=5)).delay()
    assert (ran, result.state) == ([1, 4], "PENDING")
    with pytest.raises(RuntimeError, match="resumed"):
        result.get()

    resume("shop:2")
    assert (ran, result.state) == ([1, 4, 2], "PENDING")
    resume("shop:3")
    assert ran == [1, 4, 2, 3, 5]
    assert result.get() == [[[[[None, 1], 2], 3], [None, 4]], 5]


def test_a_body_that_is_given_at_the_call_is_a_member():
    pause("shop:1")
    header = chord([act.si("return", 7)])
    result = header(step.s(shop=1))
    assert (ran, header.body) == (["return"], None)
    resume("shop:1")
    assert (ran, result.get()) == (["return", 1], [[7], 1])


def test_a_workflow_with_no_scope_or_no_task_is_as_in_celery(settings):
    assert (headers.si() | headers.si()).delay().get() is None
    settings.CELERY_SAFEGUARDS = {"ALL_TASKS": True}
    assert chain().delay() is None and group().delay().results == []


def test_a_member_may_resume_another():
    pause("shop:1")
    result = group(step.s(shop=1) | step.s(shop=2), act.si("resume", 1)).delay()
    assert (ran, result.get()) == (["resume", 1, 2], [[[None, 1], 2], 1])


def test_the_retry_of_a_members_child_is_not_taken_for_an_errback():
    (act.si("call", 1) | step.s(shop=2)).delay()
    assert ran == ["call", "try 0", "try 1", 2]


def test_a_paused_tasks_result_follows_it():
    pause("shop:1", "shop:2")
    alone, doomed = step.delay(shop=1), (step.s(shop=2) | step.s(shop=3)).delay()
    assert alone.state == doomed.state == "PENDING"
    revoke("shop:2")
    resume("shop:1", "shop:2")
    assert (ran, alone.get(), doomed.state) == ([1], [None, 1], "REVOKED")


def test_what_is_applied_by_hand_and_a_members_own_error_are_as_in_celery():
    revoke("shop:1", forever=True)
    assert chain(step.s(shop=1), step.s(shop=1)).apply().state == "SUCCESS"
    assert (act.si("apply", 1) | step.s(shop=2)).delay().state == "SUCCESS"
    assert ran == [1, 1, "apply", 1, 2]
    with pytest.raises(TaskRevokedError, match="of its own"):
        (act.si("fail") | step.s(shop=2)).delay()
