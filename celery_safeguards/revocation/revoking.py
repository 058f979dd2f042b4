"""`revoke` and `now`."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from enum import Enum
from functools import partial
from math import inf
from operator import attrgetter
from time import perf_counter
from typing import NamedTuple
from weakref import WeakKeyDictionary

from celery import current_app

from celery_safeguards import conf, lineage, signals
from celery_safeguards.compat.celery import current_worker_task
from celery_safeguards.db import connections, revocations, schema, transactions
from celery_safeguards.db.connections import Database
from celery_safeguards.db.hooks import CommitHook
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.db.sql import Connection
from celery_safeguards.db.transactions import Transaction
from celery_safeguards.lineage import Parent
from celery_safeguards.message import Header
from celery_safeguards.revocation.cutoffs import CutoffLike, instant_of
from celery_safeguards.scopes import ANY_SCOPE, validated
from celery_safeguards.utils.timestamps import SECOND, to_datetime

_MADE_AT = attrgetter("made_at")


class _Default(Enum):
    NOW = "now"

    def __repr__(self) -> str:
        return "<now>"


def now() -> datetime:
    """The time on the clock that stamps tasks, to pass as a cutoff later."""
    return to_datetime(_read_clock())


def revoke(*scopes: str, created_before: CutoffLike | _Default | None = _Default.NOW) -> datetime:
    """Skip the scopes' tasks that were created before a cutoff, and return that cutoff.

    It is part of the caller's transaction. `created_before` is an aware datetime, an ISO 8601
    string with an offset, or epoch seconds. `None` means now, and also covers the messages that
    have no stamp: use it to cancel or destroy.
    """
    return revoke_before(scopes, created_before, covers_unstamped=created_before is None)


def revoke_before(
    scopes: Sequence[str], created_before: CutoffLike | _Default | None, *, covers_unstamped: bool
) -> datetime:
    """`revoke`, where an earlier cutoff can cover the messages with no stamp too."""
    if not scopes:
        raise TypeError("revoke() needs at least one scope, like 'campaign:7'.")
    scopes = tuple(map(validated, scopes))
    Database().run(schema.require)
    instant = clock = _read_clock()
    if created_before is not None and created_before is not _Default.NOW:
        instant = instant_of(created_before, clock)
    revocation = _Revocation(conf.namespace(current_app), scopes, Cutoff(instant, covers_unstamped))
    if task := current_worker_task():
        revocation.spare_later_work_of(lineage.as_parent(task.request))

    alias = conf.settings().database
    if (awaited := transactions.open_connections()) and not transactions.under_test_case(awaited):
        transactions.wait(revocation, [c for c in awaited if c.alias == alias] or awaited)
        for transaction in transactions.watched():
            revocation.apply_within(transaction, clock)
    else:
        _finish(Database(outlives_rollback=True), [revocation])
    return to_datetime(instant)


def cutoffs_as_seen_here(namespace: str, scopes: Sequence[str]) -> dict[str, Cutoff]:
    """The committed cutoffs, and those that this thread's transactions are going to write."""
    cutoffs = Database(timeout=connections.CALL_TIMEOUT).run(revocations.cutoffs, namespace, scopes)
    for transaction in transactions.watched():
        for scope in scopes:
            if own := _reach_of(transaction, scope):
                cutoffs[scope] = own.cutoff.merged(cutoffs.get(scope, own.cutoff))
    return cutoffs


def _read_clock() -> int:
    # Before the query: a slow answer must not make a later call seem older than a cutoff.
    asked_at = perf_counter()
    instant = Database().clock()
    for transaction in transactions.watched():
        transaction.clock_readings[instant] = asked_at
    return instant


@dataclass(eq=False)
class _Revocation(CommitHook):
    """Written at the commit, with the transaction's others, so that no two can deadlock."""

    namespace: str
    scopes: Sequence[str]
    cutoff: Cutoff
    is_written: bool = False
    #: What a rollback must put back, last first.
    undo: list[Callable[[], None]] = field(default_factory=list)

    goes_first = True

    def apply_within(self, transaction: Transaction, clock: int) -> None:
        """The caller's earlier tasks would be stamped at its commit, and so outlive this."""
        readings = transaction.clock_readings
        estimate = readings.get(clock, -inf) - (clock - self.cutoff.instant) / SECOND
        cut_at = readings.get(self.cutoff.instant, estimate)
        for scope in self.scopes:
            earlier = _reach_of(transaction, scope) or _Reach(self, self.cutoff, -inf)
            for calls in (transaction.calls_in(scope), transaction.calls_in(ANY_SCOPE)):
                first = bisect_left(calls, earlier.until, key=_MADE_AT)
                for call in calls[first : bisect_left(calls, cut_at, key=_MADE_AT)]:
                    self._backdate(call.header, scope)
            reach = _Reach(self, self.cutoff.merged(earlier.cutoff), max(cut_at, earlier.until))
            _uncommitted.setdefault(transaction, defaultdict(list))[scope].append(reach)

    def _backdate(self, header: Header, scope: str) -> None:
        if (stamp := header.stamp_for(scope)) is None or not self.cutoff.covers(stamp):
            # In place: a copy for each scope would be kept until the transaction ends.
            stamps = header.inherited = header.inherited or {}
            self.undo.append(partial(_put_back, stamps, scope, stamps.get(scope)))
            stamps[scope] = self.cutoff.instant - 1

    def spare_later_work_of(self, parent: Parent) -> None:
        cutoffs = parent.own_cutoffs
        for scope in parent.stamps().keys() & self.scopes:
            self.undo.append(partial(_put_back, cutoffs, scope, cutoffs.get(scope)))
            cutoffs[scope] = max(self.cutoff.instant, cutoffs.get(scope, 0))

    def drop(self) -> None:
        while self.undo:
            self.undo.pop()()

    @classmethod
    def before_commit(cls, connection: Connection, hooks: Sequence["_Revocation"]) -> None:
        if connection.alias == conf.settings().database:
            with suppress(transactions.NotWritten):  # Then just after the commit.
                transactions.write_before_commit(connection, _write, hooks)

    @classmethod
    def after_commit(cls, alias: str, hooks: Sequence["_Revocation"]) -> None:
        _finish(Database(outlives_rollback=True), hooks)


class _Reach(NamedTuple):
    """What one transaction has revoked of one scope, up to and with a revocation."""

    revocation: _Revocation
    cutoff: Cutoff
    #: The calls made before this `perf_counter` have been backdated.
    until: float


_uncommitted: WeakKeyDictionary[Transaction, dict[str, list[_Reach]]] = WeakKeyDictionary()


def _reach_of(transaction: Transaction, scope: str) -> _Reach | None:
    reaches = _uncommitted.get(transaction, {}).get(scope, [])
    while reaches and reaches[-1].revocation.is_dropped:
        reaches.pop()
    return reaches[-1] if reaches else None


def _put_back(instants: dict[str, int], scope: str, earlier: int | None) -> None:
    if earlier is None:
        instants.pop(scope, None)
    else:
        instants[scope] = earlier


def _finish(database: Database, hooks: Sequence[_Revocation]) -> None:
    if not hooks[0].is_written:
        database.run(_write, hooks)
    for revocation in hooks:
        for scope in revocation.scopes:
            signals.revoked.emit(None, scope=scope, cutoff=to_datetime(revocation.cutoff.instant))


def _write(connection: Connection, hooks: Sequence[_Revocation]) -> None:
    latest: dict[tuple[str, str], Cutoff] = defaultdict(lambda: Cutoff(0, False))
    for revocation in hooks:
        for scope in revocation.scopes:
            name = (revocation.namespace, scope)
            latest[name] = latest[name].merged(revocation.cutoff)
    revocations.advance(connection, latest)
    for revocation in hooks:
        revocation.is_written = True
