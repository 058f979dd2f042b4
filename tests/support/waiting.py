"""Waiting on conditions, so that no test has to sleep."""

import inspect
import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

TIMEOUT = 30.0
POLL_INTERVAL = 0.02


def wait_until(
    condition: Callable[[], T],
    what: str | None = None,
    *,
    timeout: float = TIMEOUT,
    show: Callable[[], Any] | None = None,
) -> T:
    """Return the condition's first true value. `show` adds what was there instead to a failure."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            found = show() if show else repr(value)
            raise AssertionError(
                f"Waited {timeout:g}s for {what or _source_of(condition)}\nFound: {found}"
            )
        time.sleep(POLL_INTERVAL)
    return value


def assert_stays(condition: Callable[[], Any], *, seconds: float) -> None:
    """Check that something does not happen, where no later event could prove it."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if not condition():
            raise AssertionError(f"No longer true: {_source_of(condition)}")
        time.sleep(POLL_INTERVAL)


def _source_of(condition: Callable[[], Any]) -> str:
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
