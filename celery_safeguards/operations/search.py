"""Finding messages in every database, the oldest first, and the live relays."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from celery_safeguards.db.capabilities import Capabilities, of_workers
from celery_safeguards.db.heartbeats import ALIVE_FOR
from celery_safeguards.db.rows import State
from celery_safeguards.db.sql import chunks
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import queries
from celery_safeguards.operations.queries import Group, Key, Selection
from celery_safeguards.operations.storage import OperationError, Storage, load_tasks
from celery_safeguards.utils.text import printable, suggest
from celery_safeguards.utils.timestamps import span

MAX_NAMES_COMPARED = 5000
UUID = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}", re.IGNORECASE)
MIN_ID_PREFIX = 8
MAX_IDS_RESOLVED = 20


class Relay(NamedTuple):
    """A live worker, or with no queues a dedicated relay. Either sends the rows that are due."""

    namespace: str
    hostname: str
    seen_at: int
    capabilities: Capabilities


def groups(storage: Storage, selection: Selection) -> list[Group]:
    databases = storage.databases.values()
    return [group for database in databases for group in database.run(queries.groups, selection)]


def total(found: Iterable[Group]) -> int:
    return sum(group.total for group in found)


def all_keys(storage: Storage, selection: Selection) -> list[Key]:
    databases = storage.databases.values()
    return sorted(key for database in databases for key in database.run(queries.keys, selection))


def first_keys(
    storage: Storage,
    selection: Selection,
    found: Sequence[Group],
    limit: int,
    after: Key | None = None,
) -> list[Key]:
    """The oldest matches. `found` is the selection's groups.

    No index orders the whole table, so this merges the oldest rows of each group.
    """
    best: list[Key] = []
    if selection.scope is not None:  # Each query reads the whole scope, so one does for all groups.
        for database in storage.databases.values():
            best += database.run(queries.first_keys, selection, after, limit)
        return sorted(best)[:limit]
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
            head = storage.databases[group.database].run(
                queries.first_keys, one_group, after, limit
            )
            best = sorted(best + head)[:limit]
    return best


def messages(storage: Storage, keys: Sequence[Key]) -> Iterator[StoredMessage]:
    """In the order of the keys, without the rows that have gone meanwhile."""
    for batch in chunks(keys):
        found = {}
        for alias, database in storage.databases.items():
            ids = [key.id for key in batch if key.database == alias]
            found[alias] = {row.id: row for row in database.run(queries.messages_by_id, ids)}
        yield from filter(None, (found[key.database].get(key.id) for key in batch))


def live_relays(storage: Storage, namespace: str | None) -> list[Relay]:
    beats = [
        beat
        for beat in storage.main.run(queries.heartbeats, storage.now() - span(ALIVE_FOR))
        if namespace in (None, beat.namespace)
        and storage.owns(storage.main_alias, beat.origin, beat.namespace) is not False
    ]
    read = storage.main.run(of_workers, [beat.id for beat in beats])
    return [Relay(b.namespace, b.hostname, b.seen_at, read[b.id]) for b in beats if b.id in read]


def task_id_in(typed: str) -> str:
    """An id, also from `name[id]` as logs have it."""
    text = typed.strip()
    return text[text.index("[") + 1 : -1] if "[" in text[1:] and text.endswith("]") else text


def resolve_ids(storage: Storage, typed: str) -> list[str]:
    """The stored ids that someone may mean: in any case, or by their first eight characters.

    An exact match stands alone. Of several, it gives the first few: see `ambiguity`.
    """
    text = printable(task_id_in(typed))
    near = {
        task_id
        for database in storage.databases.values()
        for start in {text, text.lower(), text.upper()}
        for task_id in database.run(queries.ids_from, start, MAX_IDS_RESOLVED)
        if task_id.lower().startswith(text.lower())
    }
    if text in near:
        return [text]
    whole = [task_id for task_id in near if len(task_id) == len(text)]
    return sorted(whole if whole or len(text) < MIN_ID_PREFIX else near)[:MAX_IDS_RESOLVED]


def as_celery_writes(task_id: str) -> str:
    """For an id that has no row. A UUID may have been typed in capitals."""
    return task_id.lower() if UUID.fullmatch(task_id) else task_id


def ambiguity(typed: str, task_ids: Sequence[str]) -> str:
    named = ", ".join(task_ids[:5]) + (", and more" if len(task_ids) > 5 else "")
    return f"Several ids match {task_id_in(typed)[:255]!r}: {named}. Give the whole of one."


def widened(selection: Selection) -> Selection:
    """For a list, and never for an action: a scope or a period stands for every state."""
    period = (selection.active_since, selection.active_until)
    if selection.states or (selection.scope is None and period == (None, None)):
        return selection
    return replace(selection, states=State.ALL)


def require_known_names(storage: Storage, selection: Selection, found: Sequence[Group]) -> None:
    """Refuse a task, queue or namespace that neither a row, a live worker nor this app knows."""
    if (
        {printable(task) for task in selection.tasks} <= {group.task for group in found}
        and {printable(queue) for queue in selection.queues} <= {group.queue for group in found}
        and (found or selection.namespace in (None, storage.namespace))
    ):
        return
    load_tasks(storage.app)
    stored, live = groups(storage, Selection()), live_relays(storage, None)
    tasks = {*storage.app.tasks, *(group.task for group in stored)}
    queues = {*storage.app.amqp.queues, *(group.queue for group in stored)}
    namespaces = {storage.namespace, *(group.namespace for group in stored)}
    for relay in live:
        tasks.update(relay.capabilities.tasks)
        queues.update(relay.capabilities.queues)
        namespaces.add(relay.namespace)
    for noun, typed, known in (
        ("namespace", [selection.namespace] if selection.namespace else [], namespaces),
        ("task", selection.tasks, tasks),
        ("queue", selection.queues, queues),
    ):
        for name in map(printable, typed):
            if name not in known:
                raise OperationError(f"No {noun} is named {name!r}. {_hint(name, known)}")


def _hint(name: str, known: set[str]) -> str:
    # People often leave the module out.
    full_names = [candidate for candidate in known if candidate.endswith(f".{name}")]
    if full_names:
        return f"Did you mean {min(full_names)!r}?"
    return printable(suggest(name, sorted(known)[:MAX_NAMES_COMPARED]), 400)
