"""The messages that an action was shown to cover. It takes these, and no others.

A filter cannot stand in for them, even with a bound on `created_at`: an old message comes to
match when it fails, or when it is parked again after a requeue.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from celery_safeguards.compat.django import alias_of
from celery_safeguards.db.rows import State
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import queries
from celery_safeguards.operations.queries import Group, Selection, Target
from celery_safeguards.operations.storage import Storage

BATCH_SIZE = 500


@dataclass(frozen=True)
class Snapshot:
    #: Each message with the state that it had, the oldest first.
    messages: Sequence[tuple[Target, str]]
    #: A message that has since left these states is left alone.
    states: Sequence[str]

    @classmethod
    def take(cls, storage: Storage, selection: Selection, limit: int | None = None) -> "Snapshot":
        found = [
            message
            for database in storage.databases.values()
            for message in database.run(queries.targets, selection, limit)
        ]
        found = sorted(found)[:limit]
        # An id names a task in any state, but one that has since ended is not what was shown.
        return cls(found, selection.states or sorted({*State.STORED, *(s for _, s in found)}))

    def __len__(self) -> int:
        return len(self.messages)

    def groups(self) -> list[Group]:
        times = defaultdict(list)
        for each, state in self.messages:
            times[each.database, each.namespace, state, each.task, each.queue].append(
                each.created_at
            )
        return [Group(*names, len(at), at[0], at[-1]) for names, at in times.items()]

    def targets(self) -> Counter[Target]:
        """With counts, since one id can be sent twice in a transaction."""
        return Counter(target for target, _ in self.messages)


def target_of(row: StoredMessage) -> Target:
    names = (alias_of(row), row.namespace, row.task, row.queue)
    return Target(row.created_at, row.task_id, *names)


def current_rows(
    storage: Storage, targets: Counter[Target], states: Sequence[str]
) -> Iterator[tuple[str, list[StoredMessage]]]:
    """The rows that hold these messages now, in batches, each with its database's alias."""
    for alias in storage.databases:
        ours = [target for target, count in targets.items() if count and target.database == alias]
        for start in range(0, len(ours), BATCH_SIZE):
            wanted = Counter(
                {target: targets[target] for target in ours[start : start + BATCH_SIZE]}
            )
            by_id = Selection(task_ids=[target.task_id for target in wanted])
            found = storage.databases[alias].run(queries.messages, by_id)
            rows = []
            for row in sorted(found, key=lambda row: (row.created_at, row.id)):
                if wanted[target := target_of(row)] and row.state in states:
                    wanted[target] -= 1
                    rows.append(row)
            if rows:
                yield alias, rows
