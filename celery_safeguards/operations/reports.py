"""The queries behind the command line, the admin and the metrics. None changes anything.

They make do with the indexes that the relay needs anyway, since each one slows every commit.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from celery_safeguards.db import sql
from celery_safeguards.db.schema import HEARTBEATS, MESSAGES, REVOCATIONS
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.text import printable

_POSITION = {"postgresql": "STRPOS", "mysql": "INSTR", "sqlite": "INSTR"}
_MATCHES = {"postgresql": "~", "mysql": "REGEXP", "sqlite": "REGEXP"}


@dataclass(frozen=True)
class Selection:
    """Which messages. A field that is empty or None leaves none out."""

    namespace: str | None = None
    states: Sequence[str] = ()
    tasks: Sequence[str] = ()
    queues: Sequence[str] = ()
    task_ids: Sequence[str] = ()
    scope: str | None = None
    #: The first and the last instant of storing.
    since: int | None = None
    until: int | None = None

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
    """A message's place in a list that has the oldest first."""

    created_at: int
    id: int
    database: str


@dataclass(slots=True)
class Entry:
    """A row without its envelope and body."""

    database: str
    id: int
    format: int
    namespace: str
    state: str
    task: str
    task_id: str
    queue: str
    shape: str
    reason: str
    attempts: int
    created_at: int
    due_at: int | None
    owner: int | None
    size: int
    header: str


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


class Beat(NamedTuple):
    namespace: str
    hostname: str
    seen_at: int
    capabilities: str


class Revoked(NamedTuple):
    id: str
    namespace: str
    scope: str
    cutoff: int
    covers_unstamped: bool


def _where(connection: Connection, selection: Selection) -> tuple[str, list[Any]]:
    conditions = ["1 = 1"]
    params: list[Any] = []
    for column, values in (
        ("namespace", () if selection.namespace is None else [selection.namespace]),
        ("state", selection.states),
        ("task", selection.tasks),
        ("queue", selection.queues),
        ("task_id", selection.task_ids),
    ):
        if values:
            conditions.append(f"{column} IN ({sql.placeholders(len(values))})")
            params += map(printable, values)
    for comparison, instant in ((">=", selection.since), ("<=", selection.until)):
        if instant is not None:
            conditions.append(f"created_at {comparison} {instant:d}")
    if selection.scope is not None:
        # As text: a cast to JSON would fail the whole query for one unreadable row.
        quoted, vendor = json.dumps(selection.scope), connection.vendor
        conditions.append(
            f"CASE WHEN {_POSITION[vendor]}(marks, %s) > 0 "
            f"THEN marks {_MATCHES[vendor]} %s ELSE 1 = 0 END"
        )
        params += [quoted, rf'"scopes":\[("([^"\\]|\\.)*",)*{re.escape(quoted)}']
    return " AND ".join(conditions), params


def groups(connection: Connection, selection: Selection) -> list[Group]:
    where, params = _where(connection, selection)
    rows = sql.fetch(
        connection,
        "SELECT namespace, state, task, queue, COUNT(*), MIN(created_at), MAX(created_at) "
        f"FROM {MESSAGES} WHERE {where} GROUP BY namespace, state, task, queue",
        params,
    )
    return [Group(connection.alias, *row) for row in rows]


def keys(connection: Connection, selection: Selection) -> list[Key]:
    where, params = _where(connection, selection)
    rows = sql.fetch(connection, f"SELECT created_at, id FROM {MESSAGES} WHERE {where}", params)
    return [Key(created_at, row_id, connection.alias) for created_at, row_id in rows]


def first_keys(
    connection: Connection, selection: Selection, after: Key | None, limit: int
) -> list[Key]:
    """Quick for a selection of one group, whose rows the summary index holds in this order."""
    where, params = _where(connection, selection)
    if after:
        where += (
            f" AND created_at >= {after.created_at:d}"
            f" AND (created_at > {after.created_at:d} OR id > {after.id:d})"
        )
    rows = sql.fetch(
        connection,
        f"SELECT created_at, id FROM {MESSAGES} WHERE {where} "
        f"ORDER BY created_at, id LIMIT {limit:d}",
        params,
    )
    return [Key(created_at, row_id, connection.alias) for created_at, row_id in rows]


def targets(
    connection: Connection, selection: Selection, limit: int | None
) -> list[tuple[Target, str]]:
    """The oldest matches, each with its state."""
    where, params = _where(connection, selection)
    rows = sql.fetch(
        connection,
        f"SELECT created_at, task_id, namespace, task, queue, state FROM {MESSAGES} "
        f"WHERE {where} ORDER BY created_at" + (f" LIMIT {limit:d}" if limit else ""),
        params,
    )
    return [
        (Target(at, task_id, connection.alias, namespace, task, queue), state)
        for at, task_id, namespace, task, queue, state in rows
    ]


def entries(connection: Connection, ids: Sequence[int]) -> list[Entry]:
    rows = sql.fetch(
        connection,
        "SELECT id, format, namespace, state, task, task_id, queue, shape, reason, attempts, "
        f"created_at, due_at, owner, size, marks FROM {MESSAGES} WHERE id IN ({sql.integers(ids)})",
    )
    return [Entry(connection.alias, *row) for row in rows]


def content(connection: Connection, row_id: int, most_bytes: int) -> tuple[str, bytes] | None:
    """A row's envelope and body. A body that is too large comes back empty."""
    rows = sql.fetch(
        connection,
        f"SELECT envelope, CASE WHEN size <= %s THEN body END FROM {MESSAGES} WHERE id = %s",
        [most_bytes, row_id],
    )
    return (rows[0][0], bytes(rows[0][1] or b"")) if rows else None


def overdue(connection: Connection, namespace: str, due_before: int) -> Overdue:
    statement = f"SELECT COUNT(*), MIN(due_at) FROM {MESSAGES} WHERE namespace = %s AND due_at < %s"
    total, due_since = sql.fetch(connection, statement, [namespace, due_before])[0]
    return Overdue(connection.alias, namespace, total, due_since or 0)


def marks_after(connection: Connection, row_id: int, limit: int) -> Sequence[Any]:
    """One stretch of the whole table: (id, namespace, state, created_at, marks)."""
    return sql.fetch(
        connection,
        f"SELECT id, namespace, state, created_at, marks FROM {MESSAGES} "
        f"WHERE id > %s ORDER BY id LIMIT {limit:d}",
        [row_id],
    )


def beats(connection: Connection, seen_after: int) -> list[Beat]:
    rows = sql.fetch(
        connection,
        f"SELECT namespace, hostname, seen_at, abilities FROM {HEARTBEATS} "
        "WHERE seen_at > %s ORDER BY namespace, hostname",
        [seen_after],
    )
    return [Beat(*row) for row in rows]


def revocations(
    connection: Connection,
    namespace: str | None,
    *,
    containing: str = "",
    since: int | None = None,
    until: int | None = None,
    covers_unstamped: bool | None = None,
    limit: int | None = None,
    offset: int = 0,
) -> list[Revoked]:
    """The latest cutoff first."""
    tests = {
        "namespace = %s": namespace and printable(namespace),
        f"{_POSITION[connection.vendor]}(LOWER(scope), LOWER(%s)) > 0": containing or None,
        "cutoff >= %s": since,
        "cutoff <= %s": until,
        "covers_unstamped = %s": covers_unstamped,
    }
    given = {test: value for test, value in tests.items() if value is not None}
    rows = sql.fetch(
        connection,
        f"SELECT id, namespace, scope, cutoff, covers_unstamped FROM {REVOCATIONS} "
        f"WHERE {' AND '.join(['1 = 1', *given])} ORDER BY cutoff DESC, id "
        + ("" if limit is None else f"LIMIT {limit:d} OFFSET {offset:d}"),
        list(given.values()),
    )
    return [Revoked._make([*row[:-1], bool(row[-1])]) for row in rows]
