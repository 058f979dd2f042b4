"""Connections of our own. They stay open while they are used, and for a few seconds at most."""

import atexit
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from functools import partial
from math import inf
from typing import TypeVar

from django.db import Error, InterfaceError, OperationalError, connections

from celery_safeguards.compat.django import (
    Connection,
    driver_of,
    is_ban_by_test,
    is_pooled,
    make_unpooled,
)
from celery_safeguards.db import sql
from celery_safeguards.utils import threads
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.text import describe
from celery_safeguards.utils.threads import Job, PerProcess

R = TypeVar("R")

#: For a worker's own threads, and for all threads that call or run tasks.
MAX_FOR_BACKGROUND = 2
MAX_FOR_CALLERS = 3
#: In seconds. After a switchover the old server may stay up, and only a new connection leaves it.
MAX_AGE = 5
MAX_IDLE = 2
#: A connection that has answered this recently is as good as a new one.
FRESH_FOR = 1
#: One that came too late for its caller is kept this long for the next, or none would be in time.
KEEP_LATE_FOR = 60

#: A worker's thread waits this long for another's connection, before it opens a second.
SHARE_FOR = 0.1
#: After a refused login, its threads try no other for this long.
REFUSED_FOR = 0.9

WATCH_EVERY = 0.05
#: After this many queries, a connection is likely to repeat some of them often.
PREPARE_AFTER = 10

LOST = (OperationalError, InterfaceError)

# A task may take this connection over, so it gets no time-out but that for connecting.
_CALLER_OPTIONS = {vendor: {"connect_timeout": 10} for vendor in ("postgresql", "mysql")}
# Without these, a database host that vanishes holds a thread for a quarter of an hour.
_BACKGROUND_OPTIONS = {
    "postgresql": {"connect_timeout": 10, "keepalives_idle": 10, "tcp_user_timeout": 30_000},
    "mysql": {"connect_timeout": 10, "read_timeout": 60, "write_timeout": 60},
}
# These wait in C, which under gevent would stop every greenlet.
_BLOCKING_DRIVERS = frozenset({"psycopg2", "MySQLdb"})


class _Entry:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.settings = repr(connections.settings[connection.alias])
        self.opened_at = self.used_at = time.monotonic()
        self.was_reused = False
        self.is_set_up_by: object = None
        self.uses = 0
        #: When the query in hand is to be cut short, and whether it was.
        self.deadline, self.was_aborted = inf, False
        self.lock = threading.Lock()

    def abort_if_overdue(self) -> None:
        """From another thread. The query then fails as on a lost connection."""
        with self.lock, suppress(OSError, driver_of(self.connection).Error):
            if time.monotonic() > self.deadline:
                self.deadline, self.was_aborted = inf, True
                with socket.socket(fileno=socket.dup(self.connection.connection.fileno())) as same:
                    same.shutdown(socket.SHUT_RDWR)

    def end_deadline(self) -> None:
        with self.lock:
            self.deadline = inf

    def close(self) -> None:
        self.end_deadline()
        with suppress(Error):
            self.connection.close()
        self.connection.connection = None


class Pool:
    """A query may run twice: one that finds its connection dead is tried on a new one."""

    def __init__(self, alias: str, is_background: bool) -> None:
        self._alias, self._is_background = alias, is_background
        self._first = threading.Lock()
        self._refusal: Error | None = None
        self._refused_until = 0.0
        self._options = _BACKGROUND_OPTIONS if is_background else _CALLER_OPTIONS
        self.is_sqlite = connections[alias].vendor == "sqlite"
        self._can_abort = connections[alias].vendor == "postgresql"
        size = MAX_FOR_BACKGROUND if is_background else MAX_FOR_CALLERS
        self.slots = threading.BoundedSemaphore(1 if self.is_sqlite else size)
        self._idle: list[_Entry] = []
        #: Seconds that the last login took.
        self.connect_time = 0.0
        self._late_until = 0.0
        #: Called once with each connection, before its next query.
        self.set_up: Callable[[Connection], None] | None = None

    def note_late(self) -> None:
        """A caller has stopped waiting, perhaps for a slow login."""
        self._late_until = time.monotonic() + KEEP_LATE_FOR

    def _is_kept(self, entry: _Entry) -> bool:
        return not entry.was_reused and time.monotonic() < self._late_until

    def run(self, query: Callable[[Connection], R]) -> R:
        is_first = self._is_background and self._first.acquire(timeout=SHARE_FOR)
        try:
            with self.slots:
                if entry := self._take():
                    with suppress(*LOST):
                        return self._run_on(entry, query)
                return self._run_on_new(query)
        finally:
            if is_first:
                self._first.release()

    def run_if_open(self, query: Callable[[Connection], R], timeout: float) -> tuple[R] | None:
        """Run it in this thread, which is quicker than on one that its caller could leave.

        None if no connection was open, or if that failed or hung and is closed now.
        """
        if not (self._can_abort and self.slots.acquire(blocking=False)):
            return None
        try:
            if entry := self._take():
                entry.deadline = time.monotonic() + timeout
                with suppress(*LOST):
                    return (self._run_on(entry, query),)
            return None
        finally:
            self.slots.release()

    def _run_on_new(self, query: Callable[[Connection], R]) -> R:
        if self._refusal and time.monotonic() < self._refused_until:
            raise copy(self._refusal)
        connection = make_unpooled(self._alias, self._options)
        connection.settings_dict["AUTOCOMMIT"] = True
        return self._run_on(_Entry(connection), query)

    def hand_over(self, successor: Connection) -> Connection | None:
        """Give up the idle connection, so that the process never holds both it and Django's."""
        entry = self._take()
        self.close()
        if entry is None:
            return None
        if (
            time.monotonic() - entry.used_at < FRESH_FOR
            and entry.settings == repr(successor.settings_dict)
            and not is_pooled(successor.settings_dict)
        ):
            if entry.uses >= PREPARE_AFTER:
                sql.stop_preparing(entry.connection)
            return entry.connection
        entry.close()
        return None

    def close(self) -> None:
        while entry := self._take():
            entry.close()

    def _take(self) -> _Entry | None:
        with suppress(IndexError):
            while entry := self._idle.pop():
                if time.monotonic() - entry.opened_at <= MAX_AGE or self._is_kept(entry):
                    entry.was_reused = True
                    return entry
                entry.close()
        return None

    def _run_on(self, entry: _Entry, query: Callable[[Connection], R]) -> R:
        is_new = entry.connection.connection is None
        try:
            result = without_blocking(entry.connection, partial(self._call, entry, query))
        except BaseException:
            entry.close()
            raise
        entry.end_deadline()
        if entry.was_aborted:  # Just as its answer came.
            entry.close()
            return result
        entry.used_at = time.monotonic()
        self._idle.append(entry)
        if not threads.are_available():
            self.close()
        elif is_new:
            Job(partial(self._watch, entry)).start()
        return result

    def _call(self, entry: _Entry, query: Callable[[Connection], R]) -> R:
        # So that the ORM, and receivers of `connection_created`, use this connection too.
        threads_own, connections[self._alias] = connections[self._alias], entry.connection
        try:
            if entry.connection.connection is None:
                self._connect(entry.connection)
                self.connect_time = time.monotonic() - entry.opened_at
                entry.opened_at += self.connect_time
            if (set_up := self.set_up) and entry.is_set_up_by is not set_up:
                set_up(entry.connection)
                entry.is_set_up_by = set_up
            entry.uses += 1
            if entry.uses == PREPARE_AFTER:
                sql.start_preparing(entry.connection)
            return query(entry.connection)
        finally:
            connections[self._alias] = threads_own

    def _connect(self, connection: Connection) -> None:
        try:
            _log_in(connection)
        except Error as error:
            if self._is_background:  # Or each of a worker's threads would try for itself.
                self._refusal, self._refused_until = error, time.monotonic() + REFUSED_FOR
            raise

    def _watch(self, entry: _Entry) -> None:
        while entry.connection.connection is not None:
            time.sleep(MAX_IDLE / 8 if self._is_background else WATCH_EVERY)
            entry.abort_if_overdue()
            if time.monotonic() - entry.used_at > MAX_IDLE and not self._is_kept(entry):
                with suppress(ValueError):  # It is in use.
                    self._idle.remove(entry)
                    entry.close()


def _log_in(connection: Connection) -> None:
    """A login may run the user's code, as to fetch a token. Any error of that is an outage."""
    try:
        connection.ensure_connection()
    except Exception as error:
        raise_if_interrupt(error)
        if isinstance(error, Error) or is_ban_by_test(connection, error):
            raise
        raise OperationalError(f"the login raised {describe(error)}") from error


def without_blocking(connection: Connection, work: Callable[[], R]) -> R:
    """Under gevent, run a blocking driver in a real thread."""
    monkey = sys.modules.get("gevent.monkey")
    if not (
        monkey
        and monkey.is_module_patched("threading")
        and driver_of(connection).__name__ in _BLOCKING_DRIVERS
    ):
        return work()

    def outcome() -> tuple[R] | Exception:
        try:
            return (work(),)
        except Exception as error:  # gevent would print it.
            return error

    result: tuple[R] | Exception = sys.modules["gevent"].get_hub().threadpool.apply(outcome)
    if isinstance(result, Exception):
        raise result
    return result[0]


pools: PerProcess[Pool] = PerProcess(Pool)


@atexit.register
def close_pools() -> None:
    for pool in pools.all():
        pool.close()


_paused: list[Pool] = []


def _before_fork() -> None:
    # A child forked while SQLite holds a lock believes for ever that the file is locked.
    for pool in pools.all():
        if pool.is_sqlite:
            pool.slots.acquire()
            _paused.append(pool)
            pool.close()


def _after_fork_in_parent() -> None:
    while _paused:
        _paused.pop().slots.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_paused.clear
    )
