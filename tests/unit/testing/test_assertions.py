from decimal import Decimal
from unittest.mock import ANY
from uuid import uuid4

import pytest
from django.db import transaction

from tests.project import app
from tests.unit.testing.tasks import add, plain, sell


def test_an_argument_matches_by_position_keyword_or_default(captured_tasks):
    result = add.delay(x=1)

    for args, kwargs in [((), {}), ((1,), {}), ((1, 0), {}), ((), {"y": 0}), ((ANY,), {"y": 0})]:
        (found,) = captured_tasks.assert_enqueued(add, *args, **kwargs)
        assert (found.id, found.queue, found.kwargs) == (result.id, "celery", {"x": 1})
    captured_tasks.assert_enqueued(add.name, x=1)
    captured_tasks.assert_not_enqueued(add, 2)
    captured_tasks.assert_not_enqueued(add, y=1)
    captured_tasks.assert_not_enqueued(plain)


@pytest.mark.parametrize("value", [(1, 2), {1: "a"}, uuid4(), Decimal("1.5"), "é\0"], ids=type)
def test_a_value_matches_what_serialization_made_of_it(captured_tasks, value):
    add.apply_async([value], compression="zlib")

    captured_tasks.assert_enqueued(add, value)


def test_another_services_task_is_captured(captured_tasks):
    app.send_task("billing.charge", [7], {"cents": 5}, queue="billing")

    assert captured_tasks.assert_enqueued("billing.charge", 7, cents=5)[0].queue == "billing"
    with pytest.raises(LookupError, match=r"billing\.charge\(7, cents=5\).*another service's"):
        captured_tasks.run()
    captured_tasks.clear()
    captured_tasks.assert_not_enqueued()


def test_a_failure_shows_what_there_is_instead(captured_tasks):
    plain.delay("done")
    captured_tasks.run()
    plain.apply_async(queue="slow")
    add.delay(1, y=2)
    with transaction.atomic():
        sell.delay(1)
        transaction.set_rollback(True)

    with pytest.raises(AssertionError) as failure:
        captured_tasks.assert_enqueued(add, y=3)

    assert str(failure.value).splitlines() == [
        "Expected tests.unit.testing.tasks.add(y=3) to be enqueued.",
        "Enqueued:",
        "  tests.unit.testing.tasks.add(1, y=2) on 'celery'",
        "  tests.unit.testing.tasks.plain() on 'slow'",
        "Already run:",
        "  tests.unit.testing.tasks.plain('done') on 'celery': SUCCESS",
        "Rolled back, or still waiting for a commit:",
        "  tests.unit.testing.tasks.sell",
    ]


def test_a_long_failure_is_cut_and_has_the_offender_first(captured_tasks):
    for _ in range(30):
        add.delay("x" * 10_000)
    add.delay(5)

    with pytest.raises(AssertionError) as failure:
        captured_tasks.assert_not_enqueued(add, 5)

    lines = str(failure.value).splitlines()
    assert lines[0] == "Expected tests.unit.testing.tasks.add(5) not to be enqueued, and found 1."
    assert lines[2] == "  tests.unit.testing.tasks.add(5) on 'celery'"
    assert lines[-1] == "  ... and 11 more"
    assert max(map(len, lines)) < 150


def test_a_question_that_could_never_match_is_refused(captured_tasks):
    with pytest.raises(TypeError, match=r"no parameter 'shopp'\. Did you mean 'shop'"):
        captured_tasks.assert_not_enqueued(sell, shopp=1)
    with pytest.raises(TypeError, match="Give a task or a task's name"):
        captured_tasks.assert_not_enqueued(sell.s(1))
