"""The table of what people did to tasks and scopes. It is in the main database."""

import json
from collections.abc import Iterable
from typing import Final

from celery_safeguards.db import schema, scope_index, sql
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.text import printable

TABLE = "celery_safeguards_history"
ON_TASKS: Final = ("replay", "discard")
ON_SCOPES: Final = ("revoke", "unrevoke", "pause", "resume")
_DAY = 24 * 3600
#: Seconds for which each action's entries stay. A pause or a cutoff may be in force for long.
KEPT_FOR = dict.fromkeys(ON_TASKS, 30 * _DAY) | dict.fromkeys(ON_SCOPES, 365 * _DAY)


def add(
    connection: Connection, action: str, actor: str, entries: Iterable[tuple[str, str, str]]
) -> None:
    """Each entry is a namespace, a task id or a scope, and a detail."""
    target = (
        f"{schema.table(connection, TABLE)} "
        "(action, actor, made_at, namespace, subject, detail, subject_key)"
    )
    shared, now = [action, printable(actor)], sql.now(connection)
    for batch in sql.chunks(entries):
        values = [(*each, scope_index.key(*each[:2])) for each in batch]
        params: list[object]
        if connection.vendor == "postgresql":  # The drivers are slow with many parameters.
            columns = "entry->>0, entry->>1, entry->>2, (entry->>3)::int8"
            source = f"SELECT %s, %s, {now}, {columns} FROM json_array_elements(%s) AS entry"
            params = [*shared, json.dumps(values, ensure_ascii=False)]
        else:
            source = "VALUES " + ", ".join([f"(%s, %s, {now}, %s, %s, %s, %s)"] * len(values))
            params = [value for each in values for value in (*shared, *each)]
        sql.execute(connection, f"INSERT INTO {target} {source}", params)


def prune(connection: Connection, namespace: str, action: str, until: int) -> int:
    """Delete one batch of the entries up to an instant."""
    name = schema.table(connection, TABLE)
    condition = f"namespace = %s AND action = %s AND made_at <= %s LIMIT {sql.BATCH_ROWS}"
    found = sql.fetch(
        connection, f"SELECT id FROM {name} WHERE {condition}", [namespace, action, until]
    )
    if not found:
        return 0
    among = sql.id_among(connection, [row_id for (row_id,) in found])
    return sql.execute(connection, f"DELETE FROM {name} WHERE {among}")
