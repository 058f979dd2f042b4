"""Waiting on conditions, so that no test has to sleep."""

import inspect
import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

TIMEOUT = 30.0
POLL_INTERVAL = 0.02
#: Benchmarks time some of their waits, so only tests look less often.
MAX_INTERVAL = 0.2 if "PYTEST_VERSION" in os.environ else POLL_INTERVAL


def wait_until(
    condition: Callable[[], T],
    what: str | None = None,
    *,
    timeout: float = TIMEOUT,
    show: Callable[[], Any] | None = None,
) -> T:
    """Return the condition's first true value. `show` adds what was there instead to a failure."""
    __tracebackhide__ = True
    began = time.monotonic()
    while not (value := condition()):
        if time.monotonic() > began + timeout:
            found = show() if show else repr(value)
            raise AssertionError(
                f"Waited {timeout:g}s for {what or _source_of(condition)}\nFound: {found}"
            )
        _pause(began)
    return value


def assert_stays(condition: Callable[[], Any], *, seconds: float) -> None:
    """Check that something does not happen, where no later event could prove it."""
    __tracebackhide__ = True
    began = time.monotonic()
    while time.monotonic() < began + seconds:
        if not condition():
            raise AssertionError(f"No longer true: {_source_of(condition)}")
        _pause(began)


def _pause(began: float) -> None:
    """Longer as a wait goes on: most looks cost a login to the database."""
    time.sleep(min(POLL_INTERVAL + (time.monotonic() - began) / 20, MAX_INTERVAL))


def _source_of(condition: Callable[[], Any]) -> str:
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
