"""Which of Django's connections belong to the caller of a task, in sync code and in async."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from weakref import WeakKeyDictionary, WeakSet

from django.db import DEFAULT_DB_ALIAS, connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from celery_safeguards.compat.django import Connection, unproxied
from celery_safeguards.db.connections import in_event_loop

# From a running loop, Django hides the connections of the sync code that started the loop. That
# code is in this thread under `asyncio.run`, and in another under `async_to_sync`.
_opened_by: WeakKeyDictionary[threading.Thread, WeakSet[Connection]] = WeakKeyDictionary()
_lent: ContextVar[Sequence[Connection]] = ContextVar("lent_connections", default=())


def connections_in_use() -> Sequence[Connection]:
    if in_event_loop():
        outer = [*_lent.get(), *_opened_by.get(threading.current_thread(), ())]
        found = [c for c in connections.all(initialized_only=True) if c.connection is not None]
        found += [connection for connection in outer if connection.in_atomic_block]
    else:
        if not connections.settings.get(DEFAULT_DB_ALIAS, {}).get("AUTOCOMMIT", True):
            connections[DEFAULT_DB_ALIAS]  # It is in a transaction even before its first use.
        found = list(connections.all(initialized_only=True))
    return list(dict.fromkeys(map(unproxied, found)))


@receiver(connection_created)
def _note_thread(connection: Connection, **_: object) -> None:
    if not connection.allow_thread_sharing:
        _opened_by.setdefault(threading.current_thread(), WeakSet()).add(connection)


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
