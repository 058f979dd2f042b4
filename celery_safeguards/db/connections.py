"""Which connection a query runs on: the caller's, or one of our own."""

import os
from asyncio import _get_running_loop
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import BoundedSemaphore
from typing import Any, Concatenate, ParamSpec, TypeVar

from django.db import Error, InterfaceError, OperationalError, connections
from django.db.utils import load_backend

from celery_safeguards import conf, running
from celery_safeguards.db import greenlets
from celery_safeguards.db.sql import Connection

P = ParamSpec("P")
R = TypeVar("R")

MOST_CONNECTIONS = 4
#: What Django's test runner and pytest-django raise in a test that may not use the database.
BANS_ON_QUERIES = (AssertionError, RuntimeError)

# Without these, a database host that vanishes holds our connections for a quarter of an hour.
_TIMEOUTS: dict[str, dict[str, Any]] = {
    "postgresql": {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000},
    "mysql": {"connect_timeout": 10, "read_timeout": 60, "write_timeout": 60},
}


class Database:
    """Somewhere to run a query of the store."""

    def run(self, query: Callable[Concatenate[Connection, P], R], *a: P.args, **kw: P.kwargs) -> R:
        raise NotImplementedError


class Given(Database):
    """One of Django's connections, as it is: inside its transaction, if it has one."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def run(self, query: Callable[Concatenate[Connection, P], R], *a: P.args, **kw: P.kwargs) -> R:
        return query(self.connection, *a, **kw)


class Committing(Given):
    """A connection with autocommit off, between two of its caller's transactions."""

    def run(self, query: Callable[Concatenate[Connection, P], R], *a: P.args, **kw: P.kwargs) -> R:
        try:
            result = query(self.connection, *a, **kw)
            self.connection.commit()
        except BaseException:
            with suppress(Error):
                self.connection.rollback()
            raise
        return result


class Passing(Database):
    """A connection for one query. One that stayed open would stop a test database's removal."""

    def __init__(self, alias: str) -> None:
        self.alias = alias

    def run(self, query: Callable[Concatenate[Connection, P], R], *a: P.args, **kw: P.kwargs) -> R:
        def connect_and_run() -> R:
            connection = _own_connection(self.alias)
            try:
                return query(connection, *a, **kw)
            finally:
                _close(connection)

        if _get_running_loop() is None:
            return connect_and_run()
        with ThreadPoolExecutor(1) as thread:  # Django refuses to query on an event loop.
            return thread.submit(connect_and_run).result()


class Reconnecting(Database):
    """A caller's connection, and if that is lost, a new one. So a query may run twice."""

    def __init__(self, first: Database, alias: str) -> None:
        self._first: Database | None = first
        self._alias = alias

    def run(self, query: Callable[Concatenate[Connection, P], R], *a: P.args, **kw: P.kwargs) -> R:
        if self._first:
            with suppress(OperationalError, InterfaceError):
                return self._first.run(query, *a, **kw)
            self._first = None
        return Passing(self._alias).run(query, *a, **kw)


class Pool(Database):
    """A worker's own connections. Celery closes Django's after every task; these stay open.

    A query may run twice: one that finds its connection dead is tried on a new one.
    """

    def __init__(self, alias: str) -> None:
        self.alias = alias
        self.is_sqlite = _backend(alias).vendor == "sqlite"
        self._needs_thread = greenlets.would_block(_backend(alias))
        self.idle: list[Connection] = []
        self.slots = BoundedSemaphore(1 if self.is_sqlite else MOST_CONNECTIONS)

    def run(self, query: Callable[Concatenate[Connection, P], R], *a: P.args, **kw: P.kwargs) -> R:
        with self.slots:
            if self._needs_thread:
                return greenlets.in_real_thread(lambda: self._run(query, a, kw))
            return self._run(query, a, kw)

    def _run(self, query: Callable[..., R], args: Any, kwargs: Any) -> R:
        try:
            reused = self.idle.pop()
        except IndexError:
            pass
        else:
            with suppress(OperationalError, InterfaceError):
                return self._run_on(reused, query, args, kwargs)
        return self._run_on(_own_connection(self.alias), query, args, kwargs)

    def _run_on(self, connection: Connection, query: Callable[..., R], args: Any, kwargs: Any) -> R:
        try:
            result = query(connection, *args, **kwargs)
        except BaseException:
            _close(connection)
            raise
        self.idle.append(connection)
        return result

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                _close(self.idle.pop())


_pools: dict[str, Pool] = {}


def pool(alias: str | None = None) -> Pool:
    alias = alias or conf.settings().database
    return _pools.get(alias) or _pools.setdefault(alias, Pool(alias))


def close_pools() -> None:
    for opened in list(_pools.values()):
        opened.close()


def for_reading() -> Database:
    """The main database, by whichever way is cheapest here."""
    alias = conf.settings().database
    if _get_running_loop() is not None:
        return Passing(alias)
    if running.in_worker():
        return pool(alias)
    # Outside requests, as in beat, Django never replaces a connection that was lost.
    given = Given(connections[alias])
    return given if in_transaction(given.connection) else Reconnecting(given, alias)


def for_writing() -> Database:
    """The main database, where no rollback of the caller's can undo a write."""
    database = for_reading()
    return Passing(database.connection.alias) if isinstance(database, Given) else database


def in_transaction(connection: Connection) -> bool:
    if connection.connection is None:
        return not connection.settings_dict["AUTOCOMMIT"]
    return connection.in_atomic_block or not connection.autocommit


def keep_thread_off_django_pool() -> None:
    """Django's pool, once open in a worker's main process, breaks the children forked later."""
    for alias in connections:
        if connections.settings[alias]["OPTIONS"].get("pool"):
            connections[alias] = _own_connection(alias)


def _backend(alias: str) -> Any:
    return load_backend(connections.settings[alias]["ENGINE"]).DatabaseWrapper


def _own_connection(alias: str) -> Connection:
    backend = _backend(alias)
    settings: dict[str, Any] = dict(connections.settings[alias])
    settings.update(AUTOCOMMIT=True, CONN_HEALTH_CHECKS=False)
    settings["OPTIONS"] = {**_TIMEOUTS.get(backend.vendor, {}), **settings["OPTIONS"]}
    settings["OPTIONS"].pop("pool", None)
    settings["OPTIONS"].pop("isolation_level", None)
    connection: Connection = backend(settings, alias)
    connection.inc_thread_sharing()
    return connection


def _close(connection: Connection) -> None:
    with suppress(Error):
        connection.close()


_paused: list[Pool] = []
_parents_pools: list[Pool] = []


def _before_fork() -> None:
    # A child forked while SQLite holds a lock believes for ever that the file is locked.
    for opened in list(_pools.values()):
        if opened.is_sqlite:
            opened.slots.acquire()
            _paused.append(opened)
            opened.close()


def _after_fork_in_parent() -> None:
    while _paused:
        _paused.pop().slots.release()


def _after_fork_in_child() -> None:
    # Kept, not closed: closing a connection here would end the parent's session.
    _parents_pools.extend(_pools.values())
    _pools.clear()
    _paused.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
