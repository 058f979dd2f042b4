"""The thread that lets one database's paused rows go.

A worker leaves such a row with no holder. This thread alone gives it one, a scope's key, and lets
go the rows of a scope that is not paused. So no resume can miss a row.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import islice
from math import inf
from time import monotonic

from django.db.models import QuerySet

from celery_safeguards import lifecycle
from celery_safeguards.db import pauses, revocations, rows, schema, scope_index, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import FORMAT, Holder, State, stored_header
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header
from celery_safeguards.models import ScopeEntry, StoredMessage, has_state
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation.new_cutoffs import NewCutoffs

LOOK_EVERY, LOOK_WHILE_RESUMING = 0.5, 0.1
#: How many resumed tasks may be ahead of other work in a queue, and how many scopes share that.
WINDOW, MAX_AT_ONCE = 1000, 100
#: In case a resume was missed, so many holders are checked every so many seconds.
CHECKED_AT_ONCE, CHECK_EVERY = 50, 5
PRUNE_EVERY = 60
#: The holder of the rows that go whatever is paused: a worker will skip them.
REVOKED = 1


class Resuming:
    def __init__(
        self,
        alias: str,
        environment: Environment,
        is_first: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        """`is_first` says whether this process does what only one need do."""
        self._database, self._main = Database(alias, background=True), Database(background=True)
        self._environment, self._namespace = environment, environment.namespace
        self._is_first, self._on_change = is_first, on_change
        self._next_pruning = 0.0
        self._begin_anew()

    def _begin_anew(self) -> None:
        self._seen_resumes: set[int] = set()
        #: The holders that may have rows to let go, in queues that are not known yet.
        self._resumed: set[int] = set()
        #: By queue and holder: the rows that were let go, and that no worker had at the last look.
        self._in_flight: dict[str, dict[int, list[int]]] = defaultdict(dict)
        self._cutoffs = NewCutoffs(self._main, self._namespace)
        self._next_check, self._last_checked = -inf, Holder.NOBODY

    def step(self) -> float:
        run, namespace = self._database.run, self._namespace
        if not (self._is_first() and run(schema.is_ready)):
            self._begin_anew()
            return LOOK_EVERY
        if not run(lambda connection: _paused(connection, namespace).exists()):
            self._begin_anew()
            self._prune_if_due()
            return 2 * LOOK_EVERY
        self._note_resumes()
        self._cutoffs.for_each_batch(self._free_revoked)
        has_more = [self._sort(queue) for queue in run(rows.queues_with, namespace, State.PAUSED)]
        for holder in list(islice(self._resumed, MAX_AT_ONCE)):
            for queue in run(rows.queues_with, namespace, State.PAUSED, holder):
                self._in_flight[queue].setdefault(holder, [])
            self._resumed.remove(holder)
        for queue in list(self._in_flight):
            self._top_up(queue)
        if self._resumed or any(has_more):
            return 0
        if self._in_flight:
            return LOOK_WHILE_RESUMING
        self._prune_if_due()
        return LOOK_EVERY

    def _prune_if_due(self) -> None:
        """Only with no resume under way: whoever takes over from this process needs their rows."""
        if self._database.alias == self._main.alias and monotonic() >= self._next_pruning:
            self._main.run(pauses.prune, self._namespace)
            self._next_pruning = monotonic() + PRUNE_EVERY

    def _note_resumes(self) -> None:
        resumes = self._main.run(pauses.resumes, self._namespace)
        keys = {resumes[row_id] for row_id in resumes.keys() - self._seen_resumes}
        if monotonic() >= self._next_check:
            some = self._database.run(_holders_after, self._namespace, self._last_checked)
            self._last_checked = some[-1] if len(some) == CHECKED_AT_ONCE else Holder.NOBODY
            self._next_check = monotonic() + CHECK_EVERY
            keys.update(some)
        self._resumed |= keys - self._main.run(pauses.paused_keys, keys)
        self._seen_resumes = set(resumes)

    def _sort(self, queue: str) -> bool:
        """Give the oldest rows that have no holder one. True if there are more."""
        run = self._database.run
        ids = run(_oldest, self._namespace, Holder.NOBODY, queue, sql.BATCH_ROWS)
        # A cutoff may have come between the worker's check and its write.
        revoked = self._covered(run(_headers, ids))
        keys, paused = self._scope_keys(ids)
        holders = {}
        for row_id in ids:
            its_own = keys.get(row_id, set()) if row_id not in revoked else set()
            # A scope that is being resumed has older rows, which it must not overtake.
            likeliest = its_own & paused or its_own & {*self._resumed, *self._in_flight[queue]}
            holders[row_id] = min(likeliest or its_own, default=REVOKED)
        self._give(holders)
        self._resumed |= set(holders.values()) - paused
        return len(ids) == sql.BATCH_ROWS

    def _top_up(self, queue: str) -> None:
        run, holders = self._database.run, self._in_flight[queue]
        active = dict(islice(holders.items(), MAX_AT_ONCE))
        sent = [row_id for ids in active.values() for row_id in ids]
        # No relay of ours sends another environment's rows.
        origins = self._environment.own_origins(self._database) if sent else []
        unreceived = run(_unreceived, sent, origins)
        paused_again = self._main.run(pauses.paused_keys, active)
        for holder, ids in active.items():
            ids[:] = filter(unreceived.__contains__, ids)
            share = max(WINDOW // len(active), 1)
            if holder in paused_again:
                del holders[holder]
            elif len(ids) <= share * 3 // 4:
                oldest = run(_oldest, self._namespace, holder, queue, share - len(ids))
                ids += self._let_go(oldest, holder)
                if not (oldest or ids):
                    del holders[holder]
        if not holders:
            del self._in_flight[queue]

    def _let_go(self, ids: list[int], holder: int) -> list[int]:
        """Returns those that went. The others wait for another of their scopes."""
        keys, paused = self._scope_keys(ids if holder != REVOKED else [])
        waiting = {row_id: min(own & paused) for row_id, own in keys.items() if own & paused}
        self._give(waiting)
        if free := [row_id for row_id in ids if row_id not in waiting]:
            self._database.run(lifecycle.resume, free)
            self._on_change()
        return free

    def _scope_keys(self, ids: list[int]) -> tuple[dict[int, set[int]], set[int]]:
        """Those of each row, and which of them all are paused."""
        keys = self._database.run(_keys_of, ids)
        return keys, self._main.run(pauses.paused_keys, set().union(*keys.values()))

    def _free_revoked(self, scopes: Sequence[str]) -> None:
        """Or they would wait for a resume that may never come."""
        for ids in sql.chunks(self._database.run(_paused_in, self._namespace, scopes)):
            headers = self._database.run(_headers, ids)
            # A map's scopes are its items', which only a worker reads.
            maps = {row_id for row_id, header in headers.items() if header.scopes is None}
            self._give(dict.fromkeys(self._covered(headers) | maps, REVOKED))
            self._resumed.add(REVOKED)

    def _covered(self, headers: dict[int, Header]) -> set[int]:
        return set(self._main.run(revocations.covered, self._namespace, headers))

    def _give(self, holders: dict[int, int]) -> None:
        by_holder = defaultdict(list)
        for row_id, holder in holders.items():
            by_holder[holder].append(row_id)
        for holder, ids in by_holder.items():
            self._database.run(lifecycle.change_pause, ids, holder)


def _table(connection: Connection) -> QuerySet[StoredMessage]:
    return StoredMessage.objects.using(connection.alias)


def _paused(connection: Connection, namespace: str) -> QuerySet[StoredMessage]:
    return _table(connection).filter(state=State.PAUSED, namespace=namespace, format__lte=FORMAT)


def _holders_after(connection: Connection, namespace: str, last: int) -> list[int]:
    found = rows.holders(connection, namespace, State.PAUSED, after=last)
    return [holder for holder, _ in islice(found, CHECKED_AT_ONCE)]


def _oldest(
    connection: Connection, namespace: str, holder: int, queue: str, limit: int
) -> list[int]:
    held = _paused(connection, namespace).filter(worker=holder, queue=queue)
    return list(held.order_by("aged_from", "id").values_list("id", flat=True)[:limit])


def _unreceived(connection: Connection, ids: list[int], origins: list[str]) -> set[int]:
    # By id alone, or the planner may read the whole queue's rows.
    found = _table(connection).values_list("id", "state", "worker", "origin")
    return {
        row_id
        for some in sql.chunks(ids)
        for row_id, state, worker, origin in found.filter(id__in=some)
        if state in (State.WAITING, State.QUEUED) and worker == Holder.NOBODY and origin in origins
    }


def _paused_in(connection: Connection, namespace: str, scopes: Sequence[str]) -> list[int]:
    keys = [scope_index.key(namespace, scope) for scope in scopes]
    entries = ScopeEntry.objects.filter(scope_key__in=keys).values("row_id")
    held = _table(connection).filter(has_state(State.PAUSED), id__in=entries, format__lte=FORMAT)
    # The namespace is not in the filter, or the planner may read all of its rows.
    found = held.exclude(worker=REVOKED).values_list("id", "namespace")
    return [row_id for row_id, its_own in found if its_own == namespace]


def _keys_of(connection: Connection, ids: list[int]) -> dict[int, set[int]]:
    found = defaultdict(set)
    for row_id, scope_key in scope_index.keys_of(connection, ids) if ids else ():
        found[row_id].add(scope_key)
    return dict(found)


def _headers(connection: Connection, ids: Collection[int]) -> dict[int, Header]:
    found = _table(connection).filter(id__in=ids).values_list("id", "marks", "created_at")
    return {row_id: stored_header(text, created_at) for row_id, text, created_at in found}
