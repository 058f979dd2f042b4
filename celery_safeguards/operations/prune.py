"""Deleting old failed messages, old cutoffs and old history."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from celery_safeguards import lifecycle
from celery_safeguards.db import history, revocations
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.db.rows import State, stored_header
from celery_safeguards.db.sql import chunks
from celery_safeguards.models import Revocation
from celery_safeguards.operations import queries
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.snapshot import Snapshot, current_rows
from celery_safeguards.operations.storage import Storage

BATCH_SIZE = 10_000


@dataclass(frozen=True)
class Pruning:
    storage: Storage
    namespace: str | None
    until: int

    def old_failed(self) -> Snapshot:
        return Snapshot.take(self.storage, self._failed)

    @cached_property
    def _failed(self) -> Selection:
        """One that was held or paused for long may have failed only today."""
        return Selection(
            self.namespace,
            states=[State.FAILED],
            until=self.until,
            ended_until=self.until,
            without=self.storage.left_origins,
        )

    def delete_failed(self, snapshot: Snapshot, advance: Callable[[int], object]) -> int:
        deleted = 0
        for alias, rows in current_rows(self.storage, snapshot.targets(), snapshot.states):
            ids = [row.id for row in rows]
            deleted += self.storage.databases[alias].run(lifecycle.delete_failed, ids)
            advance(len(ids))
        return deleted

    def old_cutoffs(
        self, *, with_failed: bool, advance: Callable[[int], object]
    ) -> tuple[list[Revocation], int]:
        """The old cutoffs that can go, and how many stay to stop a stored message.

        `with_failed` is for a dry run: the old failed messages would be gone, and need no cutoff.
        A cutoff that is forever lies in the future, so it is never old.
        """
        found = self.storage.main.run(queries.revocations, self.namespace, until=self.until)
        old = {(revoked.namespace, revoked.scope): revoked for revoked in found}
        # The scopes of a workflow's later steps are in its body, so any cutoff may be one of them.
        oldest_workflow: dict[str, int] = {}
        for namespace, created_at, text in self._stored(with_failed, advance) if old else ():
            header = stored_header(text, created_at)
            if header.routes:
                stamps = [header.stamp or 0, *(header.inherited or {}).values()]
                oldest_workflow[namespace] = min(
                    *stamps, oldest_workflow.get(namespace, self.until)
                )
            for scope in header.scopes or ():
                if revoked := old.get((namespace, scope)):
                    cutoff = Cutoff(revoked.cutoff, revoked.covers_unstamped)
                    if cutoff.covers(header.stamp_for(scope)):
                        del old[namespace, scope]
        unused = [r for r in old.values() if r.cutoff <= oldest_workflow.get(r.namespace, r.cutoff)]
        return unused, len(found) - len(unused)

    def delete_cutoffs(self, cutoffs: list[Revocation], advance: Callable[[int], object]) -> int:
        deleted = 0
        # In the order of the keys, as `revoke` locks them.
        for keys in chunks(sorted(revoked.id for revoked in cutoffs)):
            deleted += self.storage.main.run(revocations.prune, keys, self.until)
            advance(len(keys))
        return deleted

    def old_history(self) -> dict[tuple[str, str], int]:
        """The count of entries of each namespace and action."""
        return self.storage.main.run(queries.old_history, self.namespace, self.until)

    def delete_history(self, advance: Callable[[int], object]) -> int:
        deleted = 0
        for namespace, action in self.old_history():
            while count := self.storage.main.run(history.prune, namespace, action, self.until):
                deleted += count
                advance(count)
        return deleted

    def _stored(
        self, but_old_failed: bool, advance: Callable[[int], object]
    ) -> Iterator[tuple[str, int, str]]:
        for database in self.storage.databases.values():
            failed = database.run(queries.keys, self._failed) if but_old_failed else []
            last, left_out = -1, {key.id for key in failed}
            while rows := database.run(queries.headers_after, last, BATCH_SIZE):
                yield from (row[1:] for row in rows if row[0] not in left_out)
                last = rows[-1][0]
                advance(len(rows))
