"""Waiting for a commit. Django has no hook just before COMMIT, so we wrap the connection.

The wrappers sit on the one connection, from its first waiter to the end of that transaction: a
transaction that sends nothing pays nothing.
"""

import atexit
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from django.core.signals import request_finished
from django.db import DEFAULT_DB_ALIAS, Error

from celery_safeguards.compat import django as compat
from celery_safeguards.db import sql
from celery_safeguards.db.callers import connections_in_use
from celery_safeguards.db.connections import Database
from celery_safeguards.db.hooks import Call, Waiter, by_kind, finish_kinds
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe

_ATTRIBUTE = "safeguards_transaction"


class _Run:
    """The `on_commit` callback for waiters that came with no other callback between them."""

    def __init__(self, transaction: "Transaction") -> None:
        self.transaction = transaction
        self.waiters: list[Waiter] = []

    def __call__(self) -> None:
        self.transaction.finish(self.transaction.first, self)


class Transaction:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        #: With autocommit off, Django runs no `on_commit` callback at the commit.
        self.is_manual = not (connection.in_atomic_block and connection.commit_on_exit)
        #: Each reading of the database's clock, with the `perf_counter` just after it.
        self.clock_readings: dict[int, float] = {}
        #: Called once it has ended, whichever way.
        self.afterwards: list[Callable[[], None]] = []
        self.first = _Run(self)
        self._runs: list[_Run] = []
        self._waiters: list[Waiter] = []
        self._savepoints: dict[str, int] = {}
        self._calls_by_id: dict[str, Call] = {}
        self._calls_by_scope: dict[str, list[Call]] = defaultdict(list)
        wrappers = {
            "commit": self._commit,
            "rollback": self._rollback,
            "close": self._close,
            "savepoint": self._savepoint,
            "savepoint_rollback": self._savepoint_rollback,
            "set_autocommit": self._set_autocommit,
        }
        self._stock = {name: getattr(connection, name) for name in wrappers}
        self._unwrap = compat.shadow(connection, {_ATTRIBUTE: self, **wrappers})
        if self.is_manual:
            _watch_for_ends_of_work()

    def add(self, waiter: Waiter) -> None:
        waiter.commits_awaited += 1
        self._waiters.append(waiter)
        callbacks = self.connection.run_on_commit
        if not self._runs or not (
            self.is_manual or (callbacks and callbacks[-1][1] is self._runs[-1])
        ):
            self._runs.append(_Run(self))
            if not self.is_manual:
                self.connection.on_commit(self._runs[-1])
        (self.first if waiter.goes_first else self._runs[-1]).waiters.append(waiter)
        if isinstance(waiter, Call):
            self._calls_by_id[waiter.task_id] = waiter
            for scope in {*(waiter.header.scopes or ()), *waiter.later_scopes}:
                self._calls_by_scope[scope].append(waiter)

    def holds(self, task_id: str) -> bool:
        call = self._calls_by_id.get(task_id)
        return call is not None and not call.is_dropped

    def calls_in(self, scope: str) -> Sequence[Call]:
        return self._calls_by_scope.get(scope, ())

    def commit_with(self, commit: Callable[[], None]) -> None:
        """Write what is due, and commit. The caller is to `finish_all` afterwards."""
        if sql.is_aborted(self.connection):  # Its COMMIT is a rollback that raises nothing.
            self._warn_of_dropping("had a query fail, and so rolled back")
            try:
                return commit()
            finally:
                self.abandon()
        live = [waiter for waiter in self._waiters if not waiter.is_dropped]
        due = [waiter for waiter in live if waiter.commits_awaited == 1]
        try:
            for kind, waiters in by_kind(due):
                kind.before_commit(self.connection, waiters)
            commit()
        except BaseException:
            # Left open, MySQL and SQLite would commit it when autocommit is turned back on.
            with suppress(Error):
                self._stock["rollback"]()
            self.abandon()
            raise
        self._unwrap()
        for waiter in live:
            waiter.commits_awaited -= 1
        for waiter in due:
            waiter.due_after = self
        return self._run_afterwards()

    def abandon(self) -> None:
        self._unwrap()
        self._drop_from(0)
        self._run_afterwards()
        if not self.is_manual and not self.connection.in_atomic_block:
            # A lock or a result may live in this database, and Django would not end that write.
            with suppress(Error):
                self.connection._commit()  # type: ignore[attr-defined]

    def commit_if_nothing_is_written(self) -> None:
        """With AUTOCOMMIT off in the settings, code that wrote nothing has no cause to commit."""
        connection = self.connection
        if not connection.settings_dict["AUTOCOMMIT"] and not connection.in_atomic_block:
            with suppress(Error):
                if not sql.may_have_written(connection):
                    self._commit()

    def _run_afterwards(self) -> None:
        while self.afterwards:
            self.afterwards.pop(0)()

    def _warn_of_dropping(self, what_happened: str) -> None:
        if self._waiters:
            log.logger.warning(
                "Database %r %s: %d tasks or revocations that waited for its commit are dropped.",
                self.connection.alias,
                what_happened,
                len(self._waiters),
            )

    def finish_all(self) -> None:
        self.finish(self.first, *self._runs)

    def finish(self, *runs: _Run) -> None:
        due = [waiter for run in runs for waiter in run.waiters if waiter.due_after is self]
        if not due:
            return
        for waiter in due:
            waiter.due_after = None
        database = Database(self.connection.alias, outlives_rollback=True)
        finish_kinds(database, *by_kind(due))

    def _commit(self) -> None:
        self.connection.validate_no_atomic_block()
        self.commit_with(self._stock["commit"])
        if self.is_manual:
            self.finish_all()
        else:
            self._finish_even_if_a_callback_raises()

    def _finish_even_if_a_callback_raises(self) -> None:
        run_callbacks = self.connection.run_and_clear_commit_hooks

        def run_and_clear_commit_hooks() -> None:
            unwrap()
            try:
                run_callbacks()
            finally:
                self.finish_all()

        unwrap = compat.shadow(
            self.connection, {"run_and_clear_commit_hooks": run_and_clear_commit_hooks}
        )

    def _rollback(self) -> None:
        self.connection.validate_no_atomic_block()
        try:
            self._stock["rollback"]()
        finally:
            self.abandon()

    def _close(self) -> None:
        self.commit_if_nothing_is_written()
        if vars(self.connection).get(_ATTRIBUTE) is not self:
            return self.connection.close()
        try:
            self._stock["close"]()
        finally:
            # SQLite's in-memory databases ignore `close`.
            if self.connection.connection is None or self.connection.closed_in_transaction:
                self._warn_of_dropping("was closed with no commit")
                self.abandon()

    def _savepoint(self) -> str | None:
        savepoint: str | None = self._stock["savepoint"]()
        if savepoint:
            self._savepoints[savepoint] = len(self._waiters)
        return savepoint

    def _savepoint_rollback(self, sid: str) -> None:
        self._stock["savepoint_rollback"](sid)
        self._drop_from(self._savepoints.get(sid, 0))  # One that we did not see precedes them all.

    def _set_autocommit(self, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        # Where the database allows this in the middle of a transaction, it is a commit.
        self._stock["set_autocommit"](autocommit, *args, **kwargs)
        if autocommit:
            self.commit_with(lambda: None)
            self.finish_all()

    def _drop_from(self, position: int) -> None:
        dropped, self._waiters[position:] = self._waiters[position:], []
        for waiter in reversed(dropped):
            if not waiter.is_dropped:
                waiter.is_dropped = True
                try:
                    waiter.drop()
                except Exception as error:
                    log.logger.error("Could not tidy up after a rollback: %s", describe(error))


@cache
def _watch_for_ends_of_work() -> None:
    request_finished.connect(_end_request)
    atexit.register(_end_process)


def _end_request(**_: Any) -> None:
    for transaction in watched():
        transaction.commit_if_nothing_is_written()


def _end_process() -> None:
    for transaction in watched():
        transaction.connection.close()


def open_connections() -> list[Connection]:
    """This thread's connections that are in a transaction."""
    return [
        connection
        for connection in connections_in_use()
        # An unused connection with autocommit off is in no transaction that anyone will commit.
        if sql.in_transaction(connection)
        and (connection.connection is not None or connection.alias == DEFAULT_DB_ALIAS)
    ]


def under_test_case(opened: Sequence[Connection] | None = None) -> bool:
    """Whether a `TestCase` has wrapped us in a transaction whose commit will never come."""
    return any(
        connection.atomic_blocks and connection.atomic_blocks[0]._from_testcase  # type: ignore[attr-defined]
        for connection in (open_connections() if opened is None else opened)
    )


def watched() -> list[Transaction]:
    """This thread's transactions that something waits for."""
    return [vars(c)[_ATTRIBUTE] for c in connections_in_use() if _ATTRIBUTE in vars(c)]


def watch(connection: Connection) -> Transaction:
    return vars(connection).get(_ATTRIBUTE) or Transaction(connection)


def wait(waiter: Waiter, opened: Sequence[Connection]) -> None:
    for connection in opened:
        watch(connection).add(waiter)
