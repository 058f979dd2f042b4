"""The messages that an action was shown to cover. It takes these, and no others.

A filter cannot stand in for them, even with a bound on `created_at`: an old message comes to
match when it fails, or when it is parked again after a requeue.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from celery_safeguards.operations import finding, reports
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Entry, Group, Selection, Target

BATCH_SIZE = 500


@dataclass(frozen=True)
class Snapshot:
    #: Each message with the state that it had, the oldest first.
    messages: Sequence[tuple[Target, str]]
    #: A message that has since left these states is left alone. Empty for any state.
    states: Sequence[str]

    @classmethod
    def take(cls, places: Places, selection: Selection, limit: int | None = None) -> "Snapshot":
        found = [
            message
            for database in places.databases.values()
            for message in database.run(reports.targets, selection, limit)
        ]
        return cls(sorted(found)[:limit], selection.states)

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


def target_of(entry: Entry) -> Target:
    names = (entry.database, entry.namespace, entry.task, entry.queue)
    return Target(entry.created_at, entry.task_id, *names)


def current_rows(
    places: Places, targets: Counter[Target], states: Sequence[str]
) -> Iterator[tuple[str, list[Entry]]]:
    """The rows that hold these messages now, in batches, each with its database's alias."""
    for alias in places.databases:
        ours = [target for target, count in targets.items() if count and target.database == alias]
        for start in range(0, len(ours), BATCH_SIZE):
            wanted = Counter(
                {target: targets[target] for target in ours[start : start + BATCH_SIZE]}
            )
            by_id = Selection(task_ids=[target.task_id for target in wanted])
            keys = sorted(places.databases[alias].run(reports.keys, by_id))
            rows = []
            for entry in finding.entries(places, keys):
                if wanted[target := target_of(entry)] and (not states or entry.state in states):
                    wanted[target] -= 1
                    rows.append(entry)
            if rows:
                yield alias, rows
