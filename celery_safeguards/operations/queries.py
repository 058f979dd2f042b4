"""The queries behind the command line, the admin and the metrics. None changes anything.

Each is run by `Database.run`, and names its alias so that no router has a say.
They make do with the indexes that the relay needs anyway, and with the scope index, since each
index slows every commit.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet

from celery_safeguards.db import starts
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.db.rows import FORMAT, Holder, State, origins, stored_header
from celery_safeguards.db.scope_index import key
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import (
    Heartbeat,
    HistoryEntry,
    Pause,
    Revocation,
    ScopeEntry,
    StoredMessage,
)
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import END_OF_TIME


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
    #: With a scope: whether only those that its revocation has skipped.
    is_skipped_by_scope: bool = False
    #: The first and the last instant of storing.
    since: int | None = None
    until: int | None = None
    #: A message must have been stored, started or ended between these instants.
    active_since: int | None = None
    active_until: int | None = None
    #: If it has ended or failed, that was by this instant.
    ended_until: int | None = None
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
    if selection.ended_until is not None:
        found = found.exclude(ended_at__gt=selection.ended_until)
    until = selection.active_until
    if selection.active_since is not None or until is not None:
        window = (selection.active_since or 0, END_OF_TIME if until is None else until)
        found = found.filter(
            Q(created_at__range=window) | Q(started_at__range=window) | Q(ended_at__range=window)
        )
    if selection.scope is not None:
        found = found.filter(_in_scope(connection, selection.namespace, selection.scope))
    if selection.is_skipped_by_scope:  # As `revocations.reason_to_skip` words it.
        reason = f"scope {selection.scope!r} was revoked"
        found = found.filter(state=State.REVOKED, reason__contains=reason)
    return found


def _in_scope(connection: Connection, namespace: str | None, scope: str) -> Q:
    names = namespaces(connection) if namespace is None else [printable(namespace)]
    keys = [key(name, scope) for name in names]
    entries = ScopeEntry.objects.using(connection.alias).filter(scope_key__in=keys).values("row_id")
    # Release 0.1 wrote no origin and no entries, so its headers are searched. As text: a cast to
    # JSON would fail the whole query for one unreadable row.
    quoted = json.dumps(scope)
    in_scopes = rf'"scopes":\[("([^"\\]|\\.)*",)*{re.escape(quoted)}'
    # The plain search is much quicker, and leaves few rows for the pattern.
    old = _table(connection).filter(namespace__in=names, origin="", marks__contains=quoted)
    old = old.filter(marks__regex=in_scopes)
    # Only if there are some: MySQL reads the whole table for a UNION.
    return Q(id__in=entries.union(old.values("id"), all=True) if old.exists() else entries)


def namespaces(connection: Connection) -> list[str]:
    """One step through the index for each. DISTINCT would read every row."""
    names = _table(connection).order_by("namespace").values_list("namespace", flat=True)
    found = list(names[:1])
    while found and (following := names.filter(namespace__gt=found[-1])[:1]):
        found += following
    return found


def ids_from(connection: Connection, start: str, limit: int) -> list[str]:
    """The first task ids in the index from here on. On PostgreSQL, LIKE could not use it."""
    found = _table(connection).filter(task_id__gte=start).order_by("task_id")
    return list(found.values_list("task_id", flat=True).distinct()[:limit])


def count_by_state(connection: Connection, selection: Selection) -> dict[str, int]:
    return dict(_matching(connection, selection).values_list("state").annotate(total=Count("*")))


def count_covered(connection: Connection, selection: Selection, scope: str, cutoff: Cutoff) -> int:
    """How many of a scope's messages a cutoff covers."""
    found = _matching(connection, replace(selection, scope=scope))
    # A task is created before it is stored, so only the other rows' headers need to be read.
    has_stamp = Q(marks__contains='"stamp":') | ~Q(marks__contains='"kept_at":')
    is_older = Q(created_at__lt=cutoff.instant) & has_stamp & ~Q(marks__contains=str(END_OF_TIME))
    others = found.exclude(is_older).values_list("marks", "created_at")
    stamps = (stored_header(*each).stamp_for(scope) for each in others)
    return found.filter(is_older).count() + sum(map(cutoff.covers, stamps))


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


def first_try(connection: Connection, task_id: str) -> tuple[int, StoredMessage | None]:
    """How many tries were followed by another, and the first of them."""
    passed = _table(connection).filter(task_id=task_id, state=State.PASSED)
    return passed.count(), passed.defer("envelope", "body").order_by("created_at").first()


def expiries(connection: Connection, ids: Sequence[int]) -> dict[int, float]:
    """In epoch seconds, of those that have one."""
    # With the next key, since the headers in an envelope have an "expires" too.
    never = '"expires":null,"companions"'
    expiring = _table(connection).filter(id__in=ids).exclude(envelope__contains=never)
    found = {}
    for row_id, envelope in expiring.values_list("id", "envelope"):
        with suppress(ValueError, TypeError, KeyError):
            found[row_id] = float(json.loads(envelope)["expires"])
    return found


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
) -> list[tuple[int, str, int, str]]:
    """One batch of all that has not ended. Not as models, which are slow to make by the million."""
    batch = _table(connection).filter(id__gt=row_id).exclude(state__in=State.ENDED).order_by("id")
    return list(batch.values_list("id", "namespace", "created_at", "marks")[:limit])


def heartbeats(connection: Connection, seen_after: int) -> list[Heartbeat]:
    """Without their `abilities`, which are large."""
    recent = Heartbeat.objects.using(connection.alias).filter(seen_at__gt=seen_after)
    return list(recent.defer("abilities").order_by("namespace", "hostname"))


def revocations(
    connection: Connection,
    namespace: str | None,
    *,
    since: int | None = None,
    until: int | None = None,
    limit: int | None = None,
) -> list[Revocation]:
    """The latest cutoff first."""
    found = Revocation.objects.using(connection.alias)
    if namespace is not None:
        found = found.filter(namespace=printable(namespace))
    if since is not None:
        found = found.filter(cutoff__gte=since)
    if until is not None:
        found = found.filter(cutoff__lte=until)
    return list(found.order_by("-cutoff", "id")[:limit])


def pauses(
    connection: Connection,
    namespace: str | None,
    keys: Collection[int] | None = None,
    limit: int | None = None,
) -> list[Pause]:
    """The last row of each scope that is paused, the oldest first."""
    found = _pauses_in_force(connection, namespace)
    if keys is not None:
        found = found.filter(scope_key__in=keys)
    return list(found.order_by("made_at", "id")[:limit])


def count_pauses(connection: Connection, namespace: str | None) -> int:
    return _pauses_in_force(connection, namespace).count()


def _pauses_in_force(connection: Connection, namespace: str | None) -> QuerySet[Pause]:
    later = Pause.objects.filter(scope_key=OuterRef("scope_key"), id__gt=OuterRef("id"))
    found = Pause.objects.using(connection.alias).filter(~Exists(later), is_paused=True)
    return found if namespace is None else found.filter(namespace=printable(namespace))


def old_history(
    connection: Connection, namespace: str | None, until: int
) -> dict[tuple[str, str], int]:
    found = HistoryEntry.objects.using(connection.alias).filter(made_at__lte=until)
    if namespace is not None:
        found = found.filter(namespace=printable(namespace))
    totals = found.values_list("namespace", "action").annotate(total=Count("*"))
    return {(name, action): total for name, action, total in totals}


def times_queued(
    connection: Connection, namespace: str, queue: str, period: tuple[int, int], limit: int
) -> list[int]:
    """From the queue to the start, for the last tasks that succeeded in the period."""
    found = _ended_in(connection, namespace, State.SUCCEEDED, queue).order_by("-aged_from")
    times = found.values_list("ended_at", "queued_at", "started_at")
    last = [
        (end, start - sent)
        for later in {0, starts.extra_stay()}
        for end, sent, start in times.filter(aged_from__range=[at + later for at in period])[:limit]
        if sent and start and (end or 0) >= period[0]
    ]
    return [waited for _, waited in sorted(last)[-limit:]]


def errored_since(connection: Connection, namespace: str, queue: str, since: int) -> dict[str, int]:
    """By task."""
    found = _ended_in(connection, namespace, State.ERRORED, queue)
    recent = found.filter(aged_from__gte=since, ended_at__gte=since)
    return dict(recent.values_list("task").annotate(total=Count("*")))


def _ended_in(
    connection: Connection, namespace: str, state: str, queue: str
) -> QuerySet[StoredMessage]:
    """The index has these in the order of `aged_from`, which for `once` is after their end."""
    found = _table(connection).filter(state=state, namespace=namespace)
    return found.filter(worker=Holder.NOBODY, queue=queue)
