"""The queries behind the command line, the admin and the metrics. None changes anything.

Each is run by `Database.run`, and names its alias so that no router has a say.
They make do with the indexes that the relay needs anyway, since each index slows every commit.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from django.db.models import Count, Max, Min, Q, QuerySet

from celery_safeguards.db.rows import FORMAT, Holder, State, origins
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import Heartbeat, Revocation, StoredMessage
from celery_safeguards.utils.text import printable


@dataclass(frozen=True)
class Selection:
    """Which messages. A field that is empty or None leaves none out.

    But with no state and no id, it covers only the states in which the table alone has a task.
    """

    namespace: str | None = None
    states: Sequence[str] = ()
    tasks: Sequence[str] = ()
    queues: Sequence[str] = ()
    task_ids: Sequence[str] = ()
    scope: str | None = None
    #: The first and the last instant of storing.
    since: int | None = None
    until: int | None = None
    origin: str | None = None
    #: Whether to leave out those that a worker or the broker has lost.
    without_lost: bool = False
    #: Each (alias, namespace, origin) to leave out.
    without: Sequence[tuple[str, str, str]] = ()

    def narrowed_to(self, since: int | None = None, until: int | None = None) -> "Selection":
        return replace(
            self,
            since=max((at for at in (since, self.since) if at is not None), default=None),
            until=min((at for at in (until, self.until) if at is not None), default=None),
        )


class Group(NamedTuple):
    """The messages of one state, task and queue in one database."""

    database: str
    namespace: str
    state: str
    task: str
    queue: str
    total: int
    oldest: int
    newest: int


class Key(NamedTuple):
    """A row's position in a list that has the oldest first."""

    created_at: int
    id: int
    database: str


class Target(NamedTuple):
    """A message, without its row's id: a parked task gets a new row at each requeue."""

    created_at: int
    task_id: str
    database: str
    namespace: str
    task: str
    queue: str


class Overdue(NamedTuple):
    database: str
    namespace: str
    total: int
    due_since: int


def _table(connection: Connection) -> QuerySet[StoredMessage]:
    return StoredMessage.objects.using(connection.alias)


def _matching(connection: Connection, selection: Selection) -> QuerySet[StoredMessage]:
    found = _table(connection)
    if selection.task_ids:
        found = found.exclude(state=State.PASSED)
    for column, values in (
        ("namespace", () if selection.namespace is None else [selection.namespace]),
        ("state", selection.states or (() if selection.task_ids else State.STORED)),
        ("task", selection.tasks),
        ("queue", selection.queues),
        ("task_id", selection.task_ids),
    ):
        if values:
            found = found.filter(**{f"{column}__in": [printable(value) for value in values]})
    if selection.origin is not None:
        found = found.filter(origin=selection.origin)
    if selection.without_lost:
        found = found.filter(aged_from=None)
    for alias, namespace, origin in selection.without:
        if alias == connection.alias:
            found = found.exclude(namespace=namespace, origin=origin)
    if selection.since is not None:
        found = found.filter(created_at__gte=selection.since)
    if selection.until is not None:
        found = found.filter(created_at__lte=selection.until)
    if selection.scope is not None:
        # As text: a cast to JSON would fail the whole query for one unreadable row.
        quoted = json.dumps(selection.scope)
        in_scopes = rf'"scopes":\[("([^"\\]|\\.)*",)*{re.escape(quoted)}'
        # The plain search is much quicker, and leaves few rows for the pattern.
        found = found.filter(marks__contains=quoted).filter(marks__regex=in_scopes)
    return found


def groups(connection: Connection, selection: Selection) -> list[Group]:
    names = _matching(connection, selection).values_list("namespace", "state", "task", "queue")
    counted = names.annotate(total=Count("*"), oldest=Min("created_at"), newest=Max("created_at"))
    return [Group._make([connection.alias, *values]) for values in counted]


def keys(connection: Connection, selection: Selection) -> list[Key]:
    found = _matching(connection, selection).values_list("created_at", "id")
    return [Key(created_at, row_id, connection.alias) for created_at, row_id in found]


def first_keys(
    connection: Connection, selection: Selection, after: Key | None, limit: int
) -> list[Key]:
    """Quick for a selection of one group, whose rows the summary index holds in this order."""
    found = _matching(connection, selection.narrowed_to(since=after.created_at if after else None))
    if after:
        found = found.filter(Q(created_at__gt=after.created_at) | Q(id__gt=after.id))
    first = found.order_by("created_at", "id").values_list("created_at", "id")[:limit]
    return [Key(created_at, row_id, connection.alias) for created_at, row_id in first]


def targets(
    connection: Connection, selection: Selection, limit: int | None
) -> list[tuple[Target, str]]:
    """The oldest matches, each with its state."""
    found = _matching(connection, selection).order_by("created_at")
    columns = found.values_list("created_at", "task_id", "namespace", "task", "queue", "state")
    return [
        (Target(created_at, task_id, connection.alias, namespace, task, queue), state)
        for created_at, task_id, namespace, task, queue, state in columns[:limit]
    ]


def messages(connection: Connection, selection: Selection) -> list[StoredMessage]:
    """Do not read their `envelope` or `body`: loading those later would ask the routers."""
    return list(_matching(connection, selection).defer("envelope", "body"))


def messages_by_id(connection: Connection, ids: Sequence[int]) -> list[StoredMessage]:
    """As `messages`."""
    return list(_table(connection).filter(id__in=ids).defer("envelope", "body"))


def tries(connection: Connection, task_id: str, limit: int) -> list[StoredMessage]:
    """The last of those that were followed by another, or that we could not follow."""
    passed = _table(connection).filter(task_id=printable(task_id), state=State.PASSED)
    return list(passed.defer("envelope", "body").order_by("-created_at")[:limit])


def content(connection: Connection, row: StoredMessage, max_bytes: int) -> tuple[str, bytes] | None:
    """A row's envelope and body, or None if it has gone. A body that is too large is empty."""
    columns = ["envelope"] if row.size > max_bytes else ["envelope", "body"]
    for envelope, *body in _table(connection).filter(id=row.id).values_list(*columns):
        return envelope, b"".join(body)
    return None


def overdue(
    connection: Connection, namespace: str, due_before: int, left: Sequence[tuple[str, str, str]]
) -> Overdue:
    counted = [
        each
        for each in origins(connection, namespace)
        if (connection.alias, namespace, each) not in left
    ]
    late = _table(connection).filter(namespace=namespace, origin__in=counted, due_at__lt=due_before)
    found = late.aggregate(total=Count("*"), since=Min("due_at"))
    return Overdue(connection.alias, namespace, found["total"], found["since"] or 0)


def queued_since(
    connection: Connection, namespace: str, queue: str, left: Sequence[tuple[str, str, str]]
) -> int | None:
    """When the oldest task that no worker has was sent to this queue."""
    found = _matching(connection, Selection(namespace, [State.QUEUED], [], [queue], without=left))
    waiting = found.filter(worker=Holder.NOBODY, aged_from__isnull=False).order_by("aged_from")
    return waiting.values_list("aged_from", flat=True).first()


def call_signatures(connection: Connection, selection: Selection) -> list[tuple[str, int]]:
    """Each with its count of rows. It is empty for those that have none."""
    return list(_matching(connection, selection).values_list("shape").annotate(total=Count("*")))


def without_call_signature(
    connection: Connection, selection: Selection, limit: int, max_bytes: int
) -> list[tuple[str, str, bytes | memoryview]]:
    """The header, the envelope and the body of the oldest."""
    found = _matching(connection, selection).filter(shape="", format__lte=FORMAT)
    oldest = found.filter(size__lte=max_bytes).order_by("created_at")
    return list(oldest.values_list("marks", "envelope", "body")[:limit])


def headers_after(
    connection: Connection, row_id: int, limit: int
) -> list[tuple[int, str, str, int, str]]:
    """One batch of all that has not ended. Not as models, which are slow to make by the million."""
    batch = _table(connection).filter(id__gt=row_id).exclude(state__in=State.ENDED).order_by("id")
    return list(batch.values_list("id", "namespace", "state", "created_at", "marks")[:limit])


def heartbeats(connection: Connection, seen_after: int) -> list[Heartbeat]:
    """Without their `abilities`, which are large."""
    recent = Heartbeat.objects.using(connection.alias).filter(seen_at__gt=seen_after)
    return list(recent.defer("abilities").order_by("namespace", "hostname"))


def revocations(
    connection: Connection,
    namespace: str | None,
    *,
    until: int | None = None,
    limit: int | None = None,
) -> list[Revocation]:
    """The latest cutoff first."""
    found = Revocation.objects.using(connection.alias)
    if namespace is not None:
        found = found.filter(namespace=printable(namespace))
    if until is not None:
        found = found.filter(cutoff__lte=until)
    return list(found.order_by("-cutoff", "id")[:limit])
