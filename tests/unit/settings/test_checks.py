from datetime import timedelta

import pytest
from django.core.checks import run_checks
from django.db import connections

from celery_safeguards import SafeguardsStep
from tests.project.celery import app


def reported():
    return {
        message.id.removeprefix("celery_safeguards."): f"{message.msg} {message.hint}"
        for message in run_checks()
        if message.id.startswith("celery_safeguards.")
    }


def test_the_defaults_pass():
    assert reported() == {}


@pytest.mark.parametrize(
    ("value", "check", "words"),
    [
        (["REQUEUE_DELAY"], "E001", "must be a dict"),
        ({"REQUEUE_DELY": 1}, "E002", "Did you mean 'REQUEUE_DELAY'?"),
        ({"max_requeues": 1}, "E002", "Did you mean 'MAX_REQUEUES'?"),
        ({"ZZZ": 1}, "E002", "Known: ALL_TASKS, DATABASE"),
        ({"REQUEUE_DELAY": "30s"}, "E003", "a number of seconds or a timedelta, got '30s'"),
        ({"REQUEUE_DELAY": True}, "E003", "got True"),
        ({"MAX_REQUEUES": 2.5}, "E003", "a whole number"),
        ({"ALL_TASKS": "sometimes"}, "E003", 'True, False or "warn"'),
        ({"RENAMED": ["a"]}, "E003", "a dict"),
        ({"RETIRED": [None]}, "E003", "a list of task names"),
        ({"NAMESPACE": "x" * 101}, "E003", "1 to 100"),
        ({"RELAY_AFTER": -1}, "E004", "zero or more"),
        ({"HOLD_AFTER": timedelta(seconds=-1)}, "E004", "zero or more"),
        ({"RELAY_AFTER": "inf"}, "E004", "at most 3650 days"),
        ({"DATABASE": "defualt"}, "E005", "Did you mean 'default'?"),
        ({"RENAMED": {"a": "b", "b": "c", "c": "b"}}, "E006", "a -> b -> c -> b"),
        ({"RENAMED": {"a": "b"}, "RETIRED": ["a"]}, "E006", "both RENAMED and RETIRED"),
    ],
)
def test_a_wrong_setting_is_a_numbered_error(settings, value, check, words):
    settings.CELERY_SAFEGUARDS = value
    assert list(reported()) == [check]
    assert words in reported()[check]


def test_the_app_must_not_be_a_tenants(settings):
    settings.TENANT_APPS = ["celery_safeguards"]
    assert "SHARED_APPS" in reported()["E007"]


def test_an_unsupported_database_is_named(monkeypatch):
    monkeypatch.setattr(connections["default"], "vendor", "oracle")
    assert "'default' is oracle" in reported()["E008"]


class OwnStep(SafeguardsStep):
    pass


@pytest.mark.parametrize(
    ("steps", "checks"),
    [(set(), ["W001"]), ({OwnStep}, []), ({"celery_safeguards:SafeguardsStep"}, [])],
)
def test_a_missing_bootstep_is_a_warning(monkeypatch, steps, checks):
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")  # This repository's tools enable it too.
    monkeypatch.setitem(app.steps, "consumer", steps)
    assert list(reported()) == checks
