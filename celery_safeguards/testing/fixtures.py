"""A pytest-django fixture: ``pytest_plugins = ["celery_safeguards.testing.fixtures"]``."""

from collections.abc import Iterator

import pytest

from celery_safeguards.testing.capture import CapturedTasks, capture_tasks


@pytest.fixture
def captured_tasks(db: None) -> Iterator[CapturedTasks]:
    """`capture_tasks()` for the length of a test."""
    with capture_tasks() as captured:
        yield captured
