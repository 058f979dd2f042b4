"""The thread that lets one database's paused rows go.

A worker leaves such a row with no holder. This thread alone then gives it to a scope that is
paused, or lets it go, and takes it from a scope that is resumed. So no resume can miss a row.
"""

from collections.abc import Callable, Collection, Sequence
from math import inf
from time import monotonic

from django.db.models import Exists, Min, OuterRef, QuerySet

from celery_safeguards import lifecycle
from celery_safeguards.db import pauses, revocations, rows, schema, scope_index, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import FORMAT, Holder, State, stored_header
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import Pause, Revocation, ScopeEntry, StoredMessage
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils.timestamps import span

LOOK_EVERY, LOOK_WHILE_RESUMING = 0.5, 0.1
#: How many resumed tasks may be ahead of other work in a queue.
WINDOW = 1000
#: Seconds between two checks of every holder, in case a resume was missed.
CHECK_ALL_EVERY = 30
#: Seconds for which a resume's row stays, and by which a cutoff may precede its commit.
KEEP_RESUMES_FOR = LATE_CUTOFFS_WITHIN = 60
READ_CUTOFFS_EVERY = 2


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
        #: The keys of the scopes that may hold rows, though they are not paused.
        self._resumed: set[int] = set()
        #: By queue, the rows that were let go and that no worker had at the last look.
        self._in_flight: dict[str, list[int]] = {}
        self._seen_cutoffs: set[tuple[str, int]] = set()
        self._cutoffs_from: int | None = None
        self._next_check = self._next_cutoffs = -inf

    def step(self) -> float:
        run, namespace = self._database.run, self._namespace
        if not (self._is_first() and run(schema.is_ready)):
            self._begin_anew()
            return LOOK_EVERY
        if self._database.alias == self._main.alias and monotonic() >= self._next_pruning:
            run(_prune_pauses, namespace)
            self._next_pruning = monotonic() + KEEP_RESUMES_FOR
        if not run(lambda connection: _paused(connection, namespace).exists()):
            self._begin_anew()
            return 2 * LOOK_EVERY
        self._note_resumes()
        self._resumed = {each for each in self._resumed if run(self._take_from, each)}
        queues = run(rows.queues_with, namespace, State.PAUSED)
        has_more = [self._sort(queue) for queue in queues]
        if monotonic() >= self._next_cutoffs:
            self._let_revoked_go()
            self._next_cutoffs = monotonic() + READ_CUTOFFS_EVERY
        if self._resumed or any(has_more):
            return 0
        return LOOK_WHILE_RESUMING if queues else LOOK_EVERY

    def _note_resumes(self) -> None:
        resumes = self._main.run(_resumes, self._namespace)
        keys = {resumes[row_id] for row_id in resumes.keys() - self._seen_resumes} | self._resumed
        is_check_due = monotonic() >= self._next_check
        if is_check_due:
            keys.update(self._database.run(rows.holders, self._namespace, State.PAUSED))
        self._resumed = keys - self._main.run(pauses.paused_keys, keys)
        self._seen_resumes = set(resumes)
        if is_check_due:
            self._next_check = monotonic() + CHECK_ALL_EVERY

    def _take_from(self, connection: Connection, holder: int) -> bool:
        """The oldest rows of each queue, as many as `_sort` can take. False if there were none."""
        queues = rows.queues_with(connection, self._namespace, State.PAUSED, holder)
        for queue in queues:
            ids = _oldest(connection, self._namespace, holder, queue, WINDOW)
            lifecycle.change_pause(connection, ids, Holder.NOBODY)
        return bool(queues)

    def _sort(self, queue: str) -> bool:
        """See to the oldest rows that have no holder. True if more could be seen to at once."""
        run = self._database.run
        in_flight = self._in_flight.setdefault(queue, [])
        if in_flight:  # No relay of ours sends another environment's.
            origins = self._environment.own_origins(self._database)
            in_flight[:] = run(_not_received, in_flight, origins)
        if (room := WINDOW - len(in_flight)) < WINDOW // 4:
            return False
        ids = run(_oldest, self._namespace, Holder.NOBODY, queue, room)
        entries = run(scope_index.keys_of, ids) if ids else ()
        paused = self._main.run(pauses.paused_keys, {scope_key for _, scope_key in entries})
        holders = {row_id: scope_key for row_id, scope_key in entries if scope_key in paused}
        for holder in set(holders.values()):
            its_own = [row_id for row_id in holders if holders[row_id] == holder]
            run(lifecycle.change_pause, its_own, holder)
        if free := [row_id for row_id in ids if row_id not in holders]:
            self._let_go(free)
            in_flight += free
        return len(ids) == room and not free

    def _let_revoked_go(self) -> None:
        """A worker then skips them, so that nothing waits for a resume that may never come."""
        now = self._main.clock()
        since = self._cutoffs_from or self._main.run(_first_pause, self._namespace) or now
        recent = self._main.run(_cutoffs_since, self._namespace, since - span(LATE_CUTOFFS_WITHIN))
        for scopes in sql.chunks(scope for scope, _ in recent - self._seen_cutoffs):
            cutoffs = self._main.run(revocations.cutoffs, self._namespace, scopes)
            for ids in sql.chunks(self._database.run(_paused_in, self._namespace, scopes)):
                headers = self._database.run(_headers, ids)
                self._let_go(
                    [
                        row_id
                        for row_id, text, created_at in headers
                        if revocations.reason_to_skip(stored_header(text, created_at), cutoffs)
                    ]
                )
        self._seen_cutoffs, self._cutoffs_from = recent, now

    def _let_go(self, ids: Sequence[int]) -> None:
        if ids:
            self._database.run(lifecycle.resume, ids)
            self._on_change()


def _table(connection: Connection) -> QuerySet[StoredMessage]:
    return StoredMessage.objects.using(connection.alias)


def _paused(connection: Connection, namespace: str) -> QuerySet[StoredMessage]:
    return _table(connection).filter(state=State.PAUSED, namespace=namespace, format__lte=FORMAT)


def _oldest(
    connection: Connection, namespace: str, holder: int, queue: str, limit: int
) -> list[int]:
    held = _paused(connection, namespace).filter(worker=holder, queue=queue)
    return list(held.order_by("aged_from", "id").values_list("id", flat=True)[:limit])


def _not_received(connection: Connection, ids: list[int], origins: list[str]) -> list[int]:
    found = _table(connection).filter(id__in=ids).values_list("id", "state", "worker", "origin")
    return [
        row_id
        for row_id, state, worker, origin in found
        if state in (State.WAITING, State.QUEUED) and worker == Holder.NOBODY and origin in origins
    ]


def _paused_in(connection: Connection, namespace: str, scopes: Sequence[str]) -> list[int]:
    keys = [scope_index.key(namespace, scope) for scope in scopes]
    entries = ScopeEntry.objects.filter(scope_key__in=keys).values("row_id")
    return list(_paused(connection, namespace).filter(id__in=entries).values_list("id", flat=True))


def _headers(connection: Connection, ids: Collection[int]) -> list[tuple[int, str, int]]:
    return list(_table(connection).filter(id__in=ids).values_list("id", "marks", "created_at"))


def _pauses(connection: Connection, namespace: str) -> QuerySet[Pause]:
    return Pause.objects.using(connection.alias).filter(namespace=namespace)


def _resumes(connection: Connection, namespace: str) -> dict[int, int]:
    resumes = _pauses(connection, namespace).filter(is_paused=False)
    return dict(resumes.values_list("id", "scope_key"))


def _first_pause(connection: Connection, namespace: str) -> int | None:
    first: int | None = _pauses(connection, namespace).aggregate(first=Min("made_at"))["first"]
    return first


def _cutoffs_since(connection: Connection, namespace: str, instant: int) -> set[tuple[str, int]]:
    found = Revocation.objects.using(connection.alias).filter(namespace=namespace)
    return set(found.filter(cutoff__gt=instant).values_list("scope", "cutoff"))


def _prune_pauses(connection: Connection, namespace: str) -> None:
    """Delete the rows that no longer count, and then old resumes."""
    recorded, long_ago = (
        _pauses(connection, namespace),
        sql.clock(connection) - span(KEEP_RESUMES_FOR),
    )
    old = list(recorded.filter(is_paused=False, made_at__lt=long_ago).values_list("id", flat=True))
    later = Pause.objects.filter(scope_key=OuterRef("scope_key"), id__gt=OuterRef("id"))
    # These first, or a pause would count again.
    superseded = list(recorded.filter(Exists(later)).values_list("id", flat=True))
    for ids in (*sql.chunks(superseded), *sql.chunks(old)):
        pauses.delete(connection, ids)
