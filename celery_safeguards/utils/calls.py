"""Calling code that may raise: the user's, or ours in the user's thread."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from traceback import walk_tb
from typing import TypeVar

from celery.exceptions import SoftTimeLimitExceeded

T = TypeVar("T")


def call_each(functions: Sequence[Callable[[], object]]) -> None:
    """Call them in order. One that raises does not stop the next, and its error comes after."""
    if len(functions) == 1:
        functions[0]()
        return
    with ExitStack() as stack:
        for function in reversed(functions):
            stack.callback(function)


def raise_if_interrupt(error: BaseException) -> None:
    """Call it first in an `except Exception`: a signal handler's error is for the user to see."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if isinstance(error, SoftTimeLimitExceeded) or any(
        frame.f_code in handlers for frame, _ in walk_tb(error.__traceback__)
    ):
        raise error


def _code_of(handler: object) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else getattr(handler, "__call__", None)  # noqa: B004
    return getattr(function, "__code__", None)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
