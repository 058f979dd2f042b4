"""Waiting for a commit. Django has no hook just before COMMIT, so we wrap the connection.

The wrappers sit on the one connection, from its first hook to the end of that transaction: a
transaction that sends nothing pays nothing.
"""

import atexit
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Concatenate, ParamSpec, TypeVar

from django.core.signals import request_finished
from django.db import DEFAULT_DB_ALIAS, Error

from celery_safeguards import conf
from celery_safeguards.compat import django as compat
from celery_safeguards.db import schema, sql
from celery_safeguards.db.callers import connections_in_use
from celery_safeguards.db.hooks import Call, CommitHook, by_kind
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import call_each, raise_if_interrupt
from celery_safeguards.utils.text import describe

P = ParamSpec("P")
R = TypeVar("R")

_ATTRIBUTE = "safeguards_transaction"


class NotWritten(Exception):
    """The transaction cannot hold our rows, and is as it was."""


def write_before_commit(
    connection: Connection,
    write: Callable[Concatenate[Connection, P], R],
    *a: P.args,
    **kw: P.kwargs,
) -> R:
    """Write in the caller's transaction, whose role or mode may forbid it. Its commit goes on."""
    is_open = sql.in_transaction(connection)
    try:
        with sql.savepoint(connection, release=False) if is_open else sql.transaction(connection):
            return write(connection, *a, **kw)
    except sql.TransactionLost as lost:
        raise lost.error from None
    except Error as error:
        schema.forget()  # The table may be gone, and then the next transaction does without.
        raise NotWritten(describe(error)) from None


class _Callback:
    """One `on_commit` callback, for hooks that came with no callback of the user's between them."""

    def __init__(self, transaction: "Transaction") -> None:
        self.transaction = transaction
        self.hooks: list[CommitHook] = []

    def __call__(self) -> None:
        self.transaction.run_hooks(self)


class Transaction:
    """One open transaction, and the hooks that wait for it."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        #: With autocommit off, Django runs no `on_commit` callback at the commit.
        self.is_manual = not (connection.in_atomic_block and connection.commit_on_exit)
        #: Each reading of the database's clock, with the `perf_counter` just before it.
        self.clock_readings: dict[int, float] = {}
        #: Called once it has ended, whichever way.
        self.afterwards: list[Callable[[], None]] = []
        self._first = _Callback(self)
        self._callbacks: list[_Callback] = []
        self._hooks: list[CommitHook] = []
        #: For each savepoint, how many hooks came before it.
        self._savepoints: dict[str, int] = {}
        self._calls_by_id: dict[str, Call] = {}
        self._calls_by_scope: dict[str, list[Call]] = defaultdict(list)
        wrappers = {name: getattr(self, f"_on_{name}") for name in compat.TRANSACTION_METHODS}
        self._stock = {name: getattr(connection, name) for name in wrappers}
        # First: a signal's exception can come just after the wrappers are in place.
        self._unwrap = compat.restorer(connection, [_ATTRIBUTE, *wrappers])
        compat.shadow(connection, {_ATTRIBUTE: self, **wrappers})
        if self.is_manual:
            _watch_for_ends_of_work()

    def add(self, hook: CommitHook) -> None:
        hook.commits_awaited += 1
        self._hooks.append(hook)
        is_ours_last = bool(self._callbacks) and (
            self.is_manual or compat.last_on_commit(self.connection) is self._callbacks[-1]
        )
        if not is_ours_last:
            self._callbacks.append(_Callback(self))
            if not self.is_manual:
                self.connection.on_commit(self._callbacks[-1])
        (self._first if hook.goes_first else self._callbacks[-1]).hooks.append(hook)
        if isinstance(hook, Call):
            self._calls_by_id[hook.task_id] = hook
            for scope in {*(hook.header.scopes or ()), *hook.later_scopes}:
                self._calls_by_scope[scope].append(hook)

    def holds(self, task_id: str) -> bool:
        call = self._calls_by_id.get(task_id)
        return call is not None and not call.is_dropped

    def calls_in(self, scope: str) -> Sequence[Call]:
        return self._calls_by_scope.get(scope, ())

    def commit_if_nothing_is_written(self) -> None:
        """With AUTOCOMMIT off in the settings, code that wrote nothing has no cause to commit."""
        connection = self.connection
        if not connection.settings_dict["AUTOCOMMIT"] and not connection.in_atomic_block:
            with suppress(Error):
                if not sql.may_have_written(connection):
                    self._on_commit()

    def run_hooks(self, *callbacks: _Callback) -> None:
        """Run the hooks that this commit has made due, each once: of these callbacks, or of all."""
        hooks = [h for each in (self._first, *(callbacks or self._callbacks)) for h in each.hooks]
        due = [hook for hook in hooks if hook.due_after is self]
        for hook in due:
            hook.due_after = None
        alias = self.connection.alias
        call_each([partial(kind.after_commit, alias, same) for kind, same in by_kind(due)])

    def _write_and_commit(self, commit: Callable[[], None]) -> None:
        """Let the hooks that wait for no other transaction write in this one, and commit."""
        live = [hook for hook in self._hooks if not hook.is_dropped]
        due = [hook for hook in live if hook.commits_awaited == 1]
        try:
            for kind, same in by_kind(due):
                kind.before_commit(self.connection, same)
            commit()
        except BaseException:
            self._roll_back_quietly()
            raise
        self._unwrap()
        for hook in live:
            hook.commits_awaited -= 1
        for hook in due:
            hook.due_after = self
        self._run_afterwards()

    def _on_commit(self) -> None:
        """Django's `commit`: write, commit, and see that the hooks run."""
        self.connection.validate_no_atomic_block()
        if sql.is_aborted(self.connection):  # Its COMMIT is a rollback that raises nothing.
            self._warn_of_dropping("had a query fail, and so rolled back")
            call_each([self._stock["commit"], self._abandon])
            return
        self._write_and_commit(self._stock["commit"])
        if self.is_manual:
            self.run_hooks()
        else:  # Django calls our callbacks, unless one of the user's raises before them.
            compat.after_next_commit_hooks(self.connection, self.run_hooks)

    def _on_rollback(self) -> None:
        self.connection.validate_no_atomic_block()
        call_each([self._stock["rollback"], self._abandon])

    def _on_close(self) -> None:
        self.commit_if_nothing_is_written()
        if vars(self.connection).get(_ATTRIBUTE) is not self:
            return self.connection.close()
        try:
            self._stock["close"]()
        finally:
            # SQLite's in-memory databases ignore `close`.
            if self.connection.connection is None or self.connection.closed_in_transaction:
                self._warn_of_dropping("was closed with no commit")
                self._abandon()

    def _on_savepoint(self) -> str | None:
        savepoint: str | None = self._stock["savepoint"]()
        if savepoint:
            self._savepoints[savepoint] = len(self._hooks)
        return savepoint

    def _on_savepoint_rollback(self, sid: str) -> None:
        self._stock["savepoint_rollback"](sid)
        self._drop_from(self._savepoints.get(sid, 0))  # One that we did not see precedes them all.

    def _on_set_autocommit(self, autocommit: bool, *args: bool, **kwargs: bool) -> None:
        if autocommit and not self.is_manual and not self.connection.in_atomic_block:
            self._roll_back_quietly()  # A signal's exception has cut the block's commit short.
        self._stock["set_autocommit"](autocommit, *args, **kwargs)
        # Where the database allows this in the middle of a transaction, it is a commit.
        if autocommit and self.is_manual:
            self._write_and_commit(lambda: None)
            self.run_hooks()

    def _roll_back_quietly(self) -> None:
        # Left open, MySQL and SQLite would commit it when autocommit is turned back on.
        try:
            self._stock["rollback"]()
        except Error:  # A signal has cut a statement short. Django's own `atomic` closes it too.
            with suppress(Error):
                self._stock["close"]()
            compat.stay_closed(self.connection)
        self._abandon()

    def _abandon(self) -> None:
        self._unwrap()
        self._drop_from(0)
        self._run_afterwards()
        if not self.is_manual and not self.connection.in_atomic_block:
            # A lock or a result may live in this database, and Django would not end that write.
            with suppress(Error):
                compat.commit_unannounced(self.connection)

    def _drop_from(self, position: int) -> None:
        dropped, self._hooks[position:] = self._hooks[position:], []
        for hook in reversed(dropped):
            if not hook.is_dropped:
                hook.is_dropped = True
                try:
                    hook.drop()
                except Exception as error:
                    raise_if_interrupt(error)
                    log.logger.error("Could not tidy up after a rollback: %s", describe(error))

    def _run_afterwards(self) -> None:
        while self.afterwards:
            self.afterwards.pop(0)()

    def _warn_of_dropping(self, what_happened: str) -> None:
        if self._hooks:
            log.logger.warning(
                "Database %r %s: %d tasks or revocations that waited for its commit are dropped.",
                self.connection.alias,
                what_happened,
                len(self._hooks),
            )


@cache
def _watch_for_ends_of_work() -> None:
    request_finished.connect(_end_request)
    atexit.register(_end_process)


def _end_request(**_: object) -> None:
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


def holder_of_write_lock(alias: str) -> Connection | None:
    """SQLite has one writer. If that is our caller, another connection would wait in vain."""
    for connection in open_connections():
        if (connection.alias, connection.vendor) == (alias, "sqlite"):
            return connection if sql.may_have_written(connection) else None
    return None


def under_test_case(opened: Sequence[Connection] | None = None) -> bool:
    """Whether a `TestCase` has wrapped us in a transaction whose commit will never come."""
    return any(map(compat.is_in_test_case, open_connections() if opened is None else opened))


def watched() -> list[Transaction]:
    """This thread's transactions that something waits for."""
    return [vars(c)[_ATTRIBUTE] for c in connections_in_use() if _ATTRIBUTE in vars(c)]


def watch(connection: Connection) -> Transaction:
    return vars(connection).get(_ATTRIBUTE) or Transaction(connection)


def wait_in_main(hook: CommitHook) -> bool:
    """Wait for the main database's transaction, or else for any. False if none will commit."""
    if not (opened := open_connections()) or under_test_case(opened):
        return False
    wait(hook, [each for each in opened if each.alias == conf.settings().database] or opened)
    return True


def wait(hook: CommitHook, opened: Sequence[Connection]) -> None:
    for connection in opened:
        watch(connection).add(hook)
