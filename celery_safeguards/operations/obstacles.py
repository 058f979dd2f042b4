"""What would keep a task from running if it were sent now."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from time import time

from celery_safeguards.compat.django import alias_of
from celery_safeguards.db import pauses, revocations, scope_index
from celery_safeguards.db.rows import stored_header
from celery_safeguards.lifecycle import REVOKED_BY_ID
from celery_safeguards.message import Header
from celery_safeguards.models import Pause, StoredMessage
from celery_safeguards.operations import fit, queries, search
from celery_safeguards.operations.formatting import command, counted, quoted
from celery_safeguards.operations.reasons import explained
from celery_safeguards.operations.storage import Storage

MAX_WARNINGS = 10
REMEMBERED_BY_WORKERS = (
    "Celery's own revoke was called on the id. A worker that heard of that skips the id for "
    "three hours, or until all workers have restarted."
)


def pauses_of(storage: Storage, row: StoredMessage) -> list[Pause]:
    """From the index too: the header of a `map` does not have its items' scopes."""
    entries = storage.databases[alias_of(row)].run(scope_index.keys_of, [row.id])
    keys = {scope_index.key(row.namespace, scope) for scope in Header.load(row.marks).scopes or ()}
    keys.update(scope_key for _, scope_key in entries)
    return storage.main.run(queries.pauses, row.namespace, keys)


def _was_revoked_by_id(row: StoredMessage) -> bool:
    return row.is_revoked or row.reason.startswith(REVOKED_BY_ID.reason)


class Obstacles:
    """Counts the messages of a replay that will not simply run, by cause."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._counts: Counter[str] = Counter()
        self._lack_of_workers = cache(self._find_lack_of_workers)

    def add(self, rows: Iterable[StoredMessage]) -> None:
        alike = defaultdict(list)
        for row in rows:
            alike[alias_of(row), row.namespace].append(row)
        for (alias, namespace), batch in alike.items():
            self._add(alias, namespace, batch)

    def causes(self) -> list[str]:
        """Each follows "it"."""
        return list(self._counts)

    def sentences(self) -> list[str]:
        named = self._counts.most_common(MAX_WARNINGS)
        sentences = [f"{counted(count, 'message')} {cause}" for cause, count in named]
        if others := self._counts.total() - sum(count for _, count in named):
            sentences.append(f"Something stands in the way of {others:,} more.")
        return sentences

    def _add(self, alias: str, namespace: str, rows: Sequence[StoredMessage]) -> None:
        main, headers = self._storage.main, [stored_header(r.marks, r.created_at) for r in rows]
        scopes = {scope for header in headers for scope in header.scopes or ()}
        cutoffs = main.run(revocations.cutoffs, namespace, scopes)
        paused = set(main.run(pauses.paused, namespace, scopes))
        expiries = self._storage.databases[alias].run(queries.expiries, [row.id for row in rows])
        for row, header in zip(rows, headers, strict=True):
            own = header.scopes or []
            revoked = [s for s in own if s in cutoffs and cutoffs[s].covers(header.stamp_for(s))]
            cause: str | None
            if revoked:
                cause = (
                    f"will be skipped, and not run: scope {quoted(revoked[0])} is revoked. "
                    f"To undo that: {command('unrevoke', revoked[0])}."
                )
            elif row.id in expiries and expiries[row.id] <= time():
                cause = "will be skipped, and not run: the expiry has passed. Call the task anew."
            elif _was_revoked_by_id(row):
                cause = f"may be skipped: {REMEMBERED_BY_WORKERS}"
            elif waits_for := paused.intersection(own):
                cause = f"will wait until scope {quoted(min(waits_for))} is resumed."
            else:
                cause = self._lack_of_workers(namespace, row.task, row.queue, row.shape or None)
            if cause:
                self._counts[cause] += 1

    @cached_property
    def _live(self) -> list[search.Relay]:
        return search.live_relays(self._storage, None)

    def _find_lack_of_workers(
        self, namespace: str, task: str, queue: str, call: str | None
    ) -> str | None:
        live = [each.capabilities for each in self._live if each.namespace == namespace]
        if not live:
            return f"will wait: namespace {quoted(namespace)} has no live worker. Start one."
        if not (workers := [each for each in live if queue in each.queues]):
            return f"will wait: no live worker is known to read queue {quoted(queue)}. Start one."
        if any(each.can_run(task, queue, call) for each in workers):
            return None
        return (
            f"will be parked, and then fail: no live worker on queue {quoted(queue)} can run "
            f"{quoted(task)}, since {explained(fit.why_not(workers, task, call))}. "
            "Deploy one that can."
        )
