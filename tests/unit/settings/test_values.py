import re
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.test import override_settings
from hypothesis import given
from hypothesis import strategies as st

from celery_safeguards import conf
from tests.project.celery import app

KEYS = [name.upper() for name in asdict(conf.Settings())]


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("REQUEUE_DELAY", "30", 30),
        ("REQUEUE_DELAY", " 0.5\n", 0.5),
        ("REQUEUE_DELAY", timedelta(minutes=2), 120),
        ("RELAY_AFTER", 0, 0),
        ("MAX_REQUEUES", "12", 12),
        ("HOLD_AFTER", "", None),
        ("HOLD_AFTER", "None", None),
        ("HOLD_AFTER", "0", 0),
        ("ALL_TASKS", "true", True),
        ("ALL_TASKS", "False", False),
        ("ALL_TASKS", 1, True),
        ("ALL_TASKS", "WARN", "warn"),
        ("RETIRED", "a.b, c.d", {"a.b", "c.d"}),
        ("RETIRED", ("a.b",), {"a.b"}),
        ("RENAMED", {"a": "b", "b": "c"}, {"a": "c", "b": "c"}),
        ("DATABASE", "other", "other"),
    ],
)
def test_values_as_people_type_them(settings, key, typed, meant):
    settings.CELERY_SAFEGUARDS = {key: typed}
    assert getattr(conf.settings(), key.lower()) == meant


def test_the_namespace_is_the_celery_apps_name_unless_set(settings):
    assert conf.namespace(app) == "project"
    settings.CELERY_SAFEGUARDS = {"NAMESPACE": "billing"}
    assert conf.namespace(app) == "billing"


def test_the_manual_lists_every_key():
    page = (Path(__file__).parents[3] / "docs/reference.md").read_text()
    assert re.findall(r"^\| `([A-Z_]+)` \|", page, re.MULTILINE) == KEYS


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.timedeltas(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.sampled_from(KEYS), anything)
def test_any_value_works_or_is_refused_by_name(key, value):
    with override_settings(CELERY_SAFEGUARDS={key: value}):
        try:
            settings = conf.settings()
        except ImproperlyConfigured as error:
            assert key in str(error)
        else:
            assert min(settings.requeue_delay, settings.relay_after, settings.max_requeues) >= 0
