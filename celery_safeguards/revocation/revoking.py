"""`revoke` and `now`."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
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
from django.db import Error

from celery_safeguards import conf, lineage, signals
from celery_safeguards.compat.celery import current_worker_task
from celery_safeguards.db import connections, revocations, schema, sql, transactions
from celery_safeguards.db.connections import Database
from celery_safeguards.db.hooks import Call, CommitHook
from celery_safeguards.db.revocations import FOREVER, Cutoff
from celery_safeguards.db.sql import Connection
from celery_safeguards.db.transactions import Transaction
from celery_safeguards.lineage import Parent
from celery_safeguards.message import Header
from celery_safeguards.revocation.cutoffs import CutoffLike, instant_of
from celery_safeguards.scopes import ANY_SCOPE, validated
from celery_safeguards.utils.timestamps import END_OF_TIME, SECOND, to_datetime

_MADE_AT = attrgetter("made_at")


class _Default(Enum):
    NOW = "now"

    def __repr__(self) -> str:
        return "<now>"


def now() -> datetime:
    """The time on the clock that stamps tasks, to pass as a cutoff later."""
    return to_datetime(_read_clock())


def revoke(
    *scopes: str,
    created_before: CutoffLike | _Default | None = _Default.NOW,
    forever: bool = False,
) -> datetime:
    """Skip the scopes' tasks that were created before a cutoff, and return that cutoff.

    It is part of the caller's transaction. `created_before` is an aware datetime, an ISO 8601
    string with an offset, or epoch seconds. `None` means now, and also covers the messages that
    have no stamp. `forever` skips every task of the scopes, later ones too, and returns now.
    """
    if not isinstance(forever, bool):
        raise TypeError(f"forever must be True or False, not {forever!r}.")
    if forever and created_before not in (None, _Default.NOW):
        raise TypeError("revoke() takes created_before or forever, and not both.")
    return revoke_before(
        scopes, created_before, covers_unstamped=created_before is None, forever=forever
    )


def revoke_before(
    scopes: Sequence[str],
    created_before: CutoffLike | _Default | None,
    *,
    covers_unstamped: bool,
    forever: bool = False,
) -> datetime:
    """`revoke`, where an earlier cutoff can cover the messages with no stamp too."""
    if not scopes:
        raise TypeError("revoke() needs at least one scope, like 'campaign:7'.")
    scopes = tuple(map(validated, scopes))
    Database().run(schema.require, current=False)
    instant = clock = _read_clock()
    if created_before is not None and created_before is not _Default.NOW:
        instant = instant_of(created_before, clock)
    cutoff = Cutoff(FOREVER, True) if forever else Cutoff(instant, covers_unstamped)
    revocation = _Revocation(conf.namespace(current_app), scopes, cutoff)
    if not forever and (task := current_worker_task()):
        revocation.spare_later_work_of(lineage.as_parent(task.request))

    if not transactions.wait_in_main(revocation):
        _finish(Database(outlives_rollback=True), [revocation])
    elif not forever:
        for transaction in transactions.watched():
            revocation.apply_within(transaction, clock)
    return to_datetime(instant)


def cutoffs_as_seen_here(namespace: str, scopes: Sequence[str]) -> dict[str, Cutoff]:
    """The committed cutoffs, and those that this thread's transactions are going to write."""
    cutoffs = Database(timeout=connections.CALL_TIMEOUT).run(revocations.cutoffs, namespace, scopes)
    for transaction in transactions.watched():
        for scope in scopes:
            if own := _revoked_in(transaction, scope):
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
    #: The ids of the rows that stand in for those which its transaction could not write.
    extra_rows: Sequence[str] = ()
    #: What a rollback must put back, last first.
    undo: list[Callable[[], None]] = field(default_factory=list)

    goes_first = True

    def apply_within(self, transaction: Transaction, clock: int) -> None:
        """Backdate the transaction's calls that were made before the cutoff.

        They would be stamped at its commit, and so outlive this revocation.
        """
        cut_at = _perf_counter_at(self.cutoff.instant, transaction, clock)
        for scope in self.scopes:
            earlier = _revoked_in(transaction, scope) or _Revoked(self, self.cutoff, -inf)
            for call in _calls_between(earlier.until, cut_at, transaction, scope):
                self._backdate(call.header, scope)
            latest = _Revoked(self, self.cutoff.merged(earlier.cutoff), max(cut_at, earlier.until))
            _uncommitted.setdefault(transaction, defaultdict(list))[scope].append(latest)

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
            for write in (_write, _write_extra) if connection.vendor == "postgresql" else (_write,):
                with suppress(transactions.NotWritten):  # If none works, just after the commit.
                    return transactions.write_before_commit(connection, write, hooks)
        return None

    @classmethod
    def after_commit(cls, alias: str, hooks: Sequence["_Revocation"]) -> None:
        _finish(Database(outlives_rollback=True), hooks)


def _perf_counter_at(instant: int, transaction: Transaction, clock: int) -> float:
    """Exact if the transaction has read this instant. Else reckoned from its reading `clock`."""
    readings = transaction.clock_readings
    return readings.get(instant, readings.get(clock, -inf) - (clock - instant) / SECOND)


def _calls_between(
    start: float, end: float, transaction: Transaction, scope: str
) -> Iterator[Call]:
    """The transaction's calls that may be in the scope, between two values of `perf_counter`."""
    for calls in (transaction.calls_in(scope), transaction.calls_in(ANY_SCOPE)):
        yield from calls[
            bisect_left(calls, start, key=_MADE_AT) : bisect_left(calls, end, key=_MADE_AT)
        ]


class _Revoked(NamedTuple):
    """What one transaction has revoked of one scope, up to and with a revocation."""

    revocation: _Revocation
    cutoff: Cutoff
    #: The calls made before this `perf_counter` have been backdated.
    until: float


_uncommitted: WeakKeyDictionary[Transaction, dict[str, list[_Revoked]]] = WeakKeyDictionary()


def _revoked_in(transaction: Transaction, scope: str) -> _Revoked | None:
    revoked = _uncommitted.get(transaction, {}).get(scope, [])
    while revoked and revoked[-1].revocation.is_dropped:
        revoked.pop()
    return revoked[-1] if revoked else None


def _put_back(instants: dict[str, int], scope: str, earlier: int | None) -> None:
    if earlier is None:
        instants.pop(scope, None)
    else:
        instants[scope] = earlier


def _finish(database: Database, hooks: Sequence[_Revocation]) -> None:
    """After the commit, or with no transaction: write what is not written, and tell receivers."""
    if not hooks[0].is_written:
        database.run(_write, hooks)
    with suppress(Error):  # The cutoffs are committed, and hold without this.
        database.run(_tidy, hooks)
    for revocation in hooks:
        for scope in revocation.scopes:
            signals.revoked.emit(None, scope=scope, cutoff=to_datetime(revocation.cutoff.instant))


def _latest(hooks: Sequence[_Revocation]) -> dict[tuple[str, str], Cutoff]:
    latest: dict[tuple[str, str], Cutoff] = defaultdict(lambda: Cutoff(0, False))
    for revocation in hooks:
        for scope in revocation.scopes:
            name = (revocation.namespace, scope)
            latest[name] = latest[name].merged(revocation.cutoff)
    return latest


def _write(connection: Connection, hooks: Sequence[_Revocation]) -> None:
    revocations.advance(connection, _latest(hooks))
    for revocation in hooks:
        revocation.is_written = True


def _write_extra(connection: Connection, hooks: Sequence[_Revocation]) -> None:
    hooks[0].extra_rows = revocations.add_extra(connection, _latest(hooks))
    for revocation in hooks:
        revocation.is_written = True


def _tidy(connection: Connection, hooks: Sequence[_Revocation]) -> None:
    """Merge any extra rows, and replace the cutoffs from before the clock was set back."""
    latest = _latest(hooks)
    if hooks[0].extra_rows:
        revocations.advance(connection, latest)
        for ids in sql.chunks(hooks[0].extra_rows):
            revocations.prune(connection, ids, END_OF_TIME)
    for namespace in {revocation.namespace for revocation in hooks}:
        for scope, ahead in revocations.ahead_of_clock(connection, namespace):
            if cutoff := latest.get((namespace, scope)):
                revocations.set_back(connection, namespace, scope, ahead, cutoff.instant)
