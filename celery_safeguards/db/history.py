"""The table of what people did to tasks and scopes. It is in the main database."""

from collections.abc import Iterable, Sequence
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
    row = f"(%s, %s, %s, %s, %s, %s, {sql.now(connection)})"
    for batch in sql.chunks(entries):
        values = [
            (action, printable(actor), name, subject, scope_index.key(name, subject), detail)
            for name, subject, detail in batch
        ]
        sql.execute(
            connection,
            f"INSERT INTO {schema.table(connection, TABLE)} "
            "(action, actor, namespace, subject, subject_key, detail, made_at) "
            f"VALUES {', '.join([row] * len(batch))}",
            [value for each in values for value in each],
        )


def prune(connection: Connection, namespace: str, action: str, until: int) -> int:
    """Delete one batch of the entries up to an instant."""
    name = schema.table(connection, TABLE)
    condition = f"namespace = %s AND action = %s AND made_at <= %s LIMIT {sql.BATCH_ROWS}"
    found: Sequence[tuple[int]] = sql.fetch(
        connection, f"SELECT id FROM {name} WHERE {condition}", [namespace, action, until]
    )
    if not found:
        return 0
    among = sql.id_among(connection, [row_id for (row_id,) in found])
    return sql.execute(connection, f"DELETE FROM {name} WHERE {among}")
