"""A task's annotations may name what is imported only for type checkers."""

import sys

import pytest
from celery import Celery
from django.db import transaction

from celery_safeguards import safe_task
from celery_safeguards.utils.signatures import signature
from celery_safeguards.worker.capabilities import parameters_of

pytestmark = pytest.mark.corner

# From Python 3.14, such a name needs no quotes.
ANNOTATION = "NotImported" if sys.version_info >= (3, 14) else "'NotImported'"


@pytest.fixture
def function():
    module = {"__name__": __name__}
    exec(f"def lazy(key: {ANNOTATION}) -> {ANNOTATION}: return f'key:{{key}}'", module)
    return module["lazy"]


def test_its_signature_can_be_read(function):
    assert list(signature(function).parameters) == ["key"]


def test_a_worker_can_tell_its_parameters_under_a_decorator(function):
    app = Celery(set_as_current=False, fixups=[])
    task = app.task(shared=False, lazy=False)(transaction.atomic(function))
    assert [name for name, _, _ in parameters_of(task)] == ["key"]


@pytest.mark.parametrize("scope", ["template", "function"])
def test_it_can_have_a_scope(function, scope):
    given = "key:{key}" if scope == "template" else function
    task = safe_task(name=f"lazy.{scope}", scope=given)(function)
    assert list(task.safeguards_policy.scopes.of([7], {})) == ["key:7"]
