"""Finding messages in every database, the oldest first."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from celery_safeguards.db.sql import batches
from celery_safeguards.operations import fleet, reports
from celery_safeguards.operations.places import Places, Refusal, load_tasks
from celery_safeguards.operations.reports import Entry, Group, Key, Selection
from celery_safeguards.utils.text import printable, suggest

MOST_NAMES_COMPARED = 5000


def groups(places: Places, selection: Selection) -> list[Group]:
    databases = places.databases.values()
    return [group for database in databases for group in database.run(reports.groups, selection)]


def total(found: Iterable[Group]) -> int:
    return sum(group.total for group in found)


def all_keys(places: Places, selection: Selection) -> list[Key]:
    databases = places.databases.values()
    return sorted(key for database in databases for key in database.run(reports.keys, selection))


def first_keys(
    places: Places,
    selection: Selection,
    found: Sequence[Group],
    limit: int,
    after: Key | None = None,
) -> list[Key]:
    """`found` is the selection's groups. No index orders the whole table, so merge their heads."""
    best: list[Key] = []
    for group in sorted(found, key=lambda group: group.oldest):
        horizon = best[-1].created_at if len(best) == limit else group.newest
        if group.oldest > horizon:
            break
        if after is None or group.newest >= after.created_at:
            one_group = replace(
                selection.narrowed_to(group.oldest, min(horizon, group.newest)),
                namespace=group.namespace,
                states=[group.state],
                tasks=[group.task],
                queues=[group.queue],
            )
            head = places.databases[group.database].run(reports.first_keys, one_group, after, limit)
            best = sorted(best + head)[:limit]
    return best


def entries(places: Places, keys: Sequence[Key]) -> Iterator[Entry]:
    """In the order of the keys, without the rows that have gone meanwhile."""
    for batch in batches((key, 0) for key in keys):
        by_place = {
            (alias, entry.id): entry
            for alias, ids in ids_by_database(batch).items()
            for entry in places.databases[alias].run(reports.entries, ids)
        }
        yield from filter(None, (by_place.get((key.database, key.id)) for key in batch))


def ids_by_database(keys: Iterable[Key]) -> dict[str, list[int]]:
    ids: dict[str, list[int]] = {}
    for key in keys:
        ids.setdefault(key.database, []).append(key.id)
    return ids


def task_id_in(typed: str) -> str:
    """An id, also from `name[id]` as logs have it."""
    text = typed.strip()
    return text[text.index("[") + 1 : -1] if "[" in text[1:] and text.endswith("]") else text


def require_known_names(places: Places, selection: Selection, found: Sequence[Group]) -> None:
    """Refuse a task, queue or namespace that neither a row, a live worker nor this app knows."""
    if (
        {printable(task) for task in selection.tasks} <= {group.task for group in found}
        and {printable(queue) for queue in selection.queues} <= {group.queue for group in found}
        and (found or selection.namespace in (None, places.namespace))
    ):
        return
    load_tasks(places.app)
    stored, live = groups(places, Selection()), fleet.alive(places, None)
    tasks = {*places.app.tasks, *(group.task for group in stored)}
    queues = {*places.app.amqp.queues, *(group.queue for group in stored)}
    namespaces = {places.namespace, *(group.namespace for group in stored)}
    for member in live:
        tasks.update(member.capabilities.tasks)
        queues.update(member.capabilities.queues)
        namespaces.add(member.namespace)
    for noun, typed, known in (
        ("namespace", [selection.namespace] if selection.namespace else [], namespaces),
        ("task", selection.tasks, tasks),
        ("queue", selection.queues, queues),
    ):
        for name in map(printable, typed):
            if name not in known:
                raise Refusal(f"No {noun} is named {name!r}. {_hint(name, known)}")


def _hint(name: str, known: set[str]) -> str:
    # People often leave the module out.
    full_names = [candidate for candidate in known if candidate.endswith(f".{name}")]
    if full_names:
        return f"Did you mean {min(full_names)!r}?"
    return printable(suggest(name, sorted(known)[:MOST_NAMES_COMPARED]), 400)
