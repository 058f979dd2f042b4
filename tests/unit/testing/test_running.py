import pytest
from celery import chord
from celery.exceptions import TaskRevokedError

from celery_safeguards import now, revoke
from celery_safeguards.tasks import revoke_scope
from tests.project.models import Item
from tests.unit.testing import tasks
from tests.unit.testing.tasks import add, fan_out, flaky, plain, sell

pytestmark = pytest.mark.corner


def states(ran):
    return [task.state for task in ran]


def test_children_run_unless_told_otherwise(captured_tasks):
    fan_out.delay(1, 2)
    assert states(captured_tasks.run(recursive=False)) == ["SUCCESS"]
    assert len(captured_tasks.enqueued(sell)) == 2

    fan_out.delay(1, 3)
    assert len(captured_tasks.run()) == Item.objects.count() + 1 == 6
    assert len(captured_tasks.history) == 7


def test_one_task_or_one_queue_can_be_run(captured_tasks):
    add.delay(1)
    plain.delay(2)
    plain.apply_async([3], queue="slow")

    assert [task.result for task in captured_tasks.run(queue="slow")] == [3]
    assert [task.result for task in captured_tasks.run(plain)] == [2]
    captured_tasks.assert_enqueued(add)


def test_workflows_run_to_their_results(captured_tasks):
    header = [add.s(1, 1), add.s(2) | tasks.become_add.s()]
    result = (chord(header, tasks.total.s()) | plain.s()).delay()
    with pytest.raises(RuntimeError, match=r"Call run\(\)"):
        result.get()

    captured_tasks.run()

    assert result.get() == 104


def test_retries_run_at_once_and_roll_back(captured_tasks):
    flaky.delay(2)

    assert states(captured_tasks.run()) == ["RETRY", "RETRY", "SUCCESS"]
    assert [item.value for item in Item.objects.all()] == [2]


def test_a_failure_is_raised_and_the_rest_stay_enqueued(captured_tasks):
    flaky.apply_async([5], link_error=plain.si("errback"))
    with pytest.raises(ConnectionError, match="not yet"):
        captured_tasks.run()
    captured_tasks.assert_enqueued(plain, "errback")

    add.delay(1, "a")
    *_, failed = captured_tasks.run(propagate=False)
    assert (failed.state, type(failed.result)) == ("FAILURE", TypeError)


def test_a_failure_points_at_the_tasks_own_line(captured_tasks):
    add.delay(1, "a")

    with pytest.raises(TypeError) as failure:
        captured_tasks.run()

    assert failure.traceback[-1].name == "add"


def test_etas_give_the_order_and_expiry_holds(captured_tasks):
    add.apply_async([1], countdown=7200)
    add.apply_async([2], countdown=3600, link=add.s(10))
    add.delay(3)
    add.apply_async([4], expires=-1)

    ran = captured_tasks.run()

    assert [task.result for task in ran] == [3, None, 2, 12, 1]
    assert ran[1].state == "REVOKED"


def test_cutoffs_skip_old_tasks_and_end_their_chains(captured_tasks):
    chain = (sell.si(1, "old") | plain.si()).delay()
    sell.delay(11, "other shop")
    revoke_scope.apply_async(["shop:1"], {"created_before": now()}, countdown=60)
    sell.delay(1, "new")

    assert states(captured_tasks.run()) == ["REVOKED", "SUCCESS", "SUCCESS", "SUCCESS"]
    assert [item.name for item in Item.objects.all()] == ["other shop", "new"]
    with pytest.raises(TaskRevokedError):
        chain.get()


def test_children_count_as_created_with_their_parent(captured_tasks):
    fan_out.delay(1, 2)
    cutoff = now()
    captured_tasks.run(fan_out)
    revoke("shop:1", created_before=cutoff)

    assert states(captured_tasks.run()) == ["REVOKED", "REVOKED"]


def test_tasks_see_what_a_worker_would_show_them(captured_tasks):
    result = tasks.own_id.delay()
    tasks.only_once.delay()
    tasks.close_shop.delay(1)
    sell.delay(1)

    *returned, skipped = [task.result for task in captured_tasks.run()]
    assert returned == [result.id, "ran", False] and "was revoked" in str(skipped)
    assert not Item.objects.exists()


def test_a_task_that_never_stops_fails_the_test(captured_tasks):
    tasks.again.delay()

    with pytest.raises(AssertionError, match="still enqueue more after 5 of them"):
        captured_tasks.run(limit=5)
