"""From a task's arguments to its scopes."""

from datetime import date
from decimal import Decimal
from enum import IntEnum
from functools import wraps
from uuid import UUID, uuid4

import pytest
from django.db import transaction
from django.db.models import TextChoices
from hypothesis import given
from hypothesis import strategies as st
from kombu.utils import json

from celery_safeguards import safe_task
from celery_safeguards.policy import policy_of


class Plan(TextChoices):
    FREE = "free", "Free of charge"


class Level(IntEnum):
    HIGH = 3


def send(campaign_id, recipient, tenant="public", *, region="eu"):
    pass


def scoped(scope, function=send, **options):
    return safe_task(scope=scope, name=uuid4().hex, **options)(function)


def scopes_of(task, *args, **kwargs):
    return policy_of(task).scopes.of(args, kwargs)


@pytest.mark.parametrize(
    "scope",
    [
        "{tenant}/{campaign_id}",
        lambda campaign_id, tenant: f"{tenant}/{campaign_id}",
        lambda tenant, campaign_id, **_: f"{tenant}/{campaign_id}",
        lambda **fields: "{tenant}/{campaign_id}".format(**fields),
        lambda c, r, t: f"{t}/{c}",
        lambda *args: f"{args[2]}/{args[0]}",
        ["{tenant}/{campaign_id}", lambda: None, lambda campaign_id: [f"public/{campaign_id}"]],
    ],
)
def test_position_keyword_and_default_give_the_same_scope(scope):
    task = scoped(scope)
    assert scopes_of(task, 7, "ada") == ["public/7"]
    assert scopes_of(task, 7, "ada", "public") == ["public/7"]
    assert scopes_of(task, recipient="ada", tenant="public", campaign_id=7) == ["public/7"]


@given(
    st.uuids()
    | st.integers()
    | st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=20)
    | st.dates()
    | st.datetimes()
    | st.tuples(st.integers(), st.uuids())
    | st.sampled_from([Plan.FREE, Level.HIGH, Decimal("1.50"), None, True, 0.1])
)
def test_a_scope_is_the_same_before_and_after_serialization(value):
    task = scoped("campaign:{campaign_id}")
    assert scopes_of(task, value, 1) == scopes_of(task, json.loads(json.dumps(value)), 1)


@pytest.mark.parametrize("value", [UUID(int=7), Plan.FREE, date(2020, 1, 31), "Ünï {x} %s", 7])
def test_a_template_gives_what_an_f_string_does(value):
    assert scoped("campaign:{campaign_id}").scope_for(campaign_id=value) == f"campaign:{value}"


def test_a_bound_task_leaves_out_self_and_a_template_can_look_inside_an_argument():
    def ship(self, order):
        pass

    task = scoped("order:{order[id]:03d}", ship, bind=True)
    assert scopes_of(task, {"id": 7}) == ["order:007"]
    with pytest.raises(ValueError, match=r"do not fill its scope 'order:.*KeyError: 'id'"):
        task.delay({})


def test_an_argument_that_a_decorator_supplies_shifts_no_other():
    def deliver(client, campaign_id, recipient):
        pass

    @wraps(deliver)
    def with_client(campaign_id, recipient):
        deliver("client", campaign_id, recipient)

    @wraps(send)
    def with_other_names(first, second):
        send(first, second)

    for function in (with_client, transaction.atomic(with_client), with_other_names):
        assert scopes_of(scoped("campaign:{campaign_id}", function), 7, 8) == ["campaign:7"]


def test_scope_for_picks_the_scope_that_its_fields_fill():
    task = scoped(["{tenant}/{campaign_id}", "tenant:{tenant}", lambda recipient, **_: recipient])
    assert task.scope_for(campaign_id=7) == "public/7"
    assert task.scope_for(campaign_id=7, tenant="acme") == "acme/7"
    assert task.scope_for(tenant="acme") == "tenant:acme"
    assert task.scope_for(recipient="ada") == "ada"
    with pytest.raises(TypeError, match="fills 3 scopes of send, and must fill one"):
        task.scope_for(campaign_id=7, recipient="ada")
    with pytest.raises(ValueError, match="Did you mean 'campaign_id'"):
        task.scope_for(campaign=7)
    with pytest.raises(TypeError, match="it has none"):
        scoped(None).scope_for(campaign_id=7)


@pytest.mark.parametrize(
    ("scope", "error", "reason"),
    [
        (
            "campaign:{campain_id}",
            ValueError,
            "not a parameter of send. Did you mean 'campaign_id'",
        ),
        ("campaign:{}", ValueError, "not a parameter of send"),
        ("campaign:{campaign_id", ValueError, "expected '}'"),
        ("", ValueError, "empty"),
        (7, TypeError, "a template, a callable or a list"),
        (["{tenant}", None], TypeError, "a template, a callable or a list"),
        (lambda campain_id: "", ValueError, "Did you mean 'campaign_id'"),
        (lambda tenant, campain_id, recipient: "", ValueError, "Did you mean 'campaign_id'"),
    ],
)
def test_a_wrong_scope_fails_at_the_definition(scope, error, reason):
    with pytest.raises(error, match=reason):
        scoped(scope)


@pytest.mark.parametrize(("value", "reason"), [("", "empty"), ("x" * 501, "at most 500")])
def test_arguments_that_make_a_bad_scope_fail_at_the_call(value, reason):
    with pytest.raises(ValueError, match=reason):
        scoped("{campaign_id}").delay(value, 1)


@pytest.mark.parametrize(("count", "length"), [(1001, 1), (150, 400)])
def test_too_many_scopes_are_refused_at_the_call(count, length):
    @safe_task(name=f"many.{count}", scope=lambda: [f"{n}:{'x' * length}" for n in range(count)])
    def many(): ...

    with pytest.raises(ValueError, match="at most"):
        many.delay()
