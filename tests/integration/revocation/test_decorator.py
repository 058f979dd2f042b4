"""`@safe_task` is `shared_task` with the safeguards."""

from uuid import uuid4

import pytest
from celery import Task, shared_task

from celery_safeguards import safe_task


def test_a_bare_task_keeps_its_name_documentation_and_signature():
    @safe_task
    def add_numbers(a, b):
        """Adds."""
        return a + b

    assert add_numbers.name == f"{__name__}.add_numbers"
    assert (add_numbers.__doc__, add_numbers(1, 2), add_numbers.apply((1, 2)).get()) == (
        "Adds.",
        3,
        3,
    )
    with pytest.raises(TypeError, match="missing 1 required"):
        add_numbers.delay(1)


def test_celerys_options_and_the_users_own_reach_the_task():
    options = {
        "name": "every.option",
        "acks_late": True,
        "rate_limit": "5/s",
        "ignore_result": True,
        "time_limit": 9,
        "serializer": "json",
        "max_retries": 2,
        "autoretry_for": (KeyError,),
        "team": "growth",
    }
    tries = []

    @safe_task(scope="x:{x}", bind=True, **options)
    def flaky(self, x):
        tries.append((self.request.retries, x))
        raise KeyError

    assert {name: getattr(flaky, name) for name in options} == options
    assert flaky.apply([7]).state == "FAILURE"
    assert tries == [(0, 7), (1, 7), (2, 7)]


def test_a_base_class_keeps_its_hooks():
    calls = []

    class Base(Task):
        def before_start(self, task_id, args, kwargs):
            calls.append("base")

        def on_success(self, *_):
            calls.append("success")

    def define(**options):
        return safe_task(name=uuid4().hex, scope="x", base=Base, **options)(takes_one)

    define().apply([1])
    define(before_start=lambda *_: calls.append("option")).apply([1])
    assert calls == ["base", "success", "option", "success"]


def takes_one(value):
    pass


@pytest.mark.parametrize(
    ("define", "reason"),
    [
        (lambda: safe_task("campaign:{id}"), "try scope='campaign:{id}'"),
        (lambda: safe_task(durable="no"), "durable= must be True or False"),
        (lambda: safe_task(once=None), "once= must be True or False"),
        (lambda: safe_task(scopes=["x"]), "Did you mean 'scope'"),
        (lambda: safe_task(oncommit=False), "Did you mean 'on_commit'"),
        (lambda: safe_task(shared_task(takes_one)), "use it alone"),
    ],
)
def test_a_mistake_fails_at_the_definition(define, reason):
    with pytest.raises(TypeError, match=reason):
        define()
