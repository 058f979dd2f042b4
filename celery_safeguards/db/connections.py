"""The one choice of connection: the caller's if it is open and fit, or else one of our own."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Concatenate, ParamSpec, TypeVar

from celery import current_task
from django.db import OperationalError, connections

from celery_safeguards import conf
from celery_safeguards.compat import django as compat
from celery_safeguards.compat.django import Connection
from celery_safeguards.db import schema, sql
from celery_safeguards.db.pool import LOST, pools, without_blocking
from celery_safeguards.utils.threads import Job, PerProcess

P = ParamSpec("P")
R = TypeVar("R")

#: Seconds for which a hanging database may hold up the caller of a task.
CALL_TIMEOUT = 1.5
#: Seconds for which one query that hangs spares the next callers the wait.
BACK_OFF = 10
MAX_DEADLOCKS = 3
#: What Django's test runner and pytest-django raise in a test that may not use the database.
BANS_ON_QUERIES = (AssertionError, RuntimeError)


class DatabaseTimeout(OperationalError):
    def __init__(self) -> None:
        super().__init__("the database did not answer in time")


@dataclass
class _Overdue:
    """The last query that outlasted its caller's wait."""

    job: Job[object] | None = None
    since: float = 0

    def is_hanging(self) -> bool:
        return bool(self.job and not self.job.is_done and monotonic() - self.since < BACK_OFF)


_overdue: PerProcess[_Overdue] = PerProcess(lambda alias: _Overdue())


class Database:
    """Runs queries on one alias, and leaves Django's connections as it found them.

    A query is a function that takes a connection. It may run again if that turns out to be lost,
    or after a deadlock.

    :param timeout: Seconds after which `DatabaseTimeout` is raised, though the query goes on. It
        does not apply inside the caller's transaction.
    :param outlives_rollback: Never use the caller's transaction.
    :param apart: For a call that makes no query in stock Celery. The caller's connection may be in
        a raw transaction or a stream of rows, and a query that hangs would hold up its next one.
    :param background: For a worker's own threads, which take no connection from its tasks.
    :param for_task: For a pool process just before or after a task, where Celery has none current.
    """

    def __init__(
        self,
        alias: str | None = None,
        *,
        timeout: float | None = None,
        outlives_rollback: bool = False,
        apart: bool = False,
        background: bool = False,
        for_task: bool = False,
    ) -> None:
        self._is_for_task, self._is_apart = for_task, apart
        self.alias = alias or conf.settings().database
        self.timeout = timeout
        self._outlives_rollback, self._is_background = outlives_rollback, background

    def run(self, query: Callable[Concatenate[Connection, P], R], *a: P.args, **kw: P.kwargs) -> R:
        def harmlessly(connection: Connection, tries_left: int = MAX_DEADLOCKS) -> R:
            try:
                with schema.isolation(connection):
                    return query(connection, *a, **kw)
            except OperationalError as error:
                # Two batches can lock the same rows in different orders.
                if not (tries_left and sql.is_deadlock(error) and sql.is_idle(connection)):
                    raise
            return harmlessly(connection, tries_left - 1)

        return self._run(harmlessly)

    def clock(self) -> int:
        connection = connections[self.alias]
        return sql.clock(connection) if connection.vendor == "sqlite" else self._run(sql.clock)

    @property
    def connect_time(self) -> float:
        return pools(self.alias, self._is_background).connect_time

    def _run(self, query: Callable[[Connection], R]) -> R:
        if in_event_loop():  # Django refuses to query there.
            return self._wait_for(Job(partial(pools(self.alias, self._is_background).run, query)))
        connection = compat.unproxied(connections[self.alias])
        if connection.connection is None:
            return self._run_on_own(query, connection)
        if sql.in_transaction(connection) and not sql.is_idle(connection):
            if self._outlives_rollback and not compat.is_wrapped_by_test(connection):
                return self._run_on_own(query, None)
            return query(connection)
        if self._is_apart and not self._should_share(connection):
            return self._run_on_own(query, None)
        try:
            return self._run_on_callers(query, connection)
        except LOST as error:
            # Outside requests, as in beat, Django never replaces a connection that was lost.
            if isinstance(error, DatabaseTimeout) or connection.is_usable():
                raise
        return self._run_on_own(query, None)

    @property
    def is_in_pool_process(self) -> bool:
        is_in_task = self._is_for_task or bool(current_task)
        return is_in_task and threading.current_thread() is threading.main_thread()

    def _should_share(self, connection: Connection) -> bool:
        """A second connection would double a worker's total, or wait for SQLite's read lock."""
        if connection.vendor == "mysql":  # It does not show whether it is in use.
            return False
        is_sqlite = connection.vendor == "sqlite"
        return (is_sqlite or self.is_in_pool_process) and sql.is_idle(connection)

    def _run_on_callers(self, query: Callable[[Connection], R], connection: Connection) -> R:
        if self.timeout is None or connection.vendor == "sqlite":
            return query(connection)
        job = Job(partial(without_blocking, connection, partial(query, connection)))
        try:
            return self._wait_for(job)
        finally:
            if job.is_running:
                compat.before_next_use(connection, job.wait)

    def _run_on_own(self, query: Callable[[Connection], R], closed: Connection | None) -> R:
        pool = pools(self.alias, self._is_background)
        if closed and self.is_in_pool_process:
            # A pool process has one connection: the task takes ours, if it needs one.
            compat.before_next_connect(closed, lambda: pools(self.alias, False).hand_over(closed))
        if self.timeout is None:
            return pool.run(query)
        began = monotonic()
        if not _overdue(self.alias).is_hanging() and (
            done := pool.run_if_open(query, self.timeout)
        ):
            return done[0]
        return self._wait_for(Job(partial(pool.run, query)), spent=monotonic() - began)

    def _wait_for(self, job: Job[R], spent: float = 0) -> R:
        overdue = _overdue(self.alias)
        if self.timeout is not None and overdue.is_hanging():
            raise DatabaseTimeout
        if not job.start().wait(self.timeout and self.timeout - spent):
            overdue.job, overdue.since = job, monotonic()
            pools(self.alias, self._is_background).note_late()
            raise DatabaseTimeout
        return job.result()


def in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
