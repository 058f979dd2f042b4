"""Under gevent, a driver that waits in C stops every greenlet, and the worker's loop with them."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

R = TypeVar("R")

_BLOCKING_DRIVERS = frozenset({"psycopg2", "MySQLdb"})


def would_block(backend: Any) -> bool:
    monkey = sys.modules.get("gevent.monkey")
    if monkey is None or not monkey.is_module_patched("threading"):
        return False
    return backend.Database.__name__ in _BLOCKING_DRIVERS


def in_real_thread(work: Callable[[], R]) -> R:
    outcome: Future[R] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:  # gevent would print it.
            outcome.set_exception(error)

    sys.modules["gevent"].get_hub().threadpool.apply(run)
    return outcome.result()
