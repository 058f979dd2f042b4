"""Which of Django's connections belong to the caller of a task, in sync code and in async."""

from asyncio import _get_running_loop, _set_running_loop
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from django.db import DEFAULT_DB_ALIAS, connections

from celery_safeguards.db.sql import Connection

_lent: ContextVar[Sequence[Connection]] = ContextVar("lent_connections", default=())


def connections_in_use() -> Sequence[Connection]:
    if (loop := _get_running_loop()) is None:
        if not connections.settings.get(DEFAULT_DB_ALIAS, {}).get("AUTOCOMMIT", True):
            connections[DEFAULT_DB_ALIAS]  # It is in a transaction even before its first use.
        return connections.all(initialized_only=True)
    # From a running loop, Django hides the connections of the sync code that started the loop.
    _set_running_loop(None)
    try:
        outer = [*_lent.get(), *connections.all(initialized_only=True)]
    finally:
        _set_running_loop(loop)
    own = [c for c in connections.all(initialized_only=True) if c.connection is not None]
    return list(dict.fromkeys([*own, *(c for c in outer if c.in_atomic_block)]))


@contextmanager
def lending_transactions() -> Iterator[None]:
    """Around `async_to_sync`, whose coroutine runs in another thread, yet in our transactions."""
    lent = [c for c in connections.all(initialized_only=True) if c.in_atomic_block]
    token = _lent.set(lent)
    try:
        yield
    finally:
        lent.clear()  # A coroutine that outlives the call has a copy of this context.
        _lent.reset(token)
