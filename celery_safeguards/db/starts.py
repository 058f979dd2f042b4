"""For `once=True`: the one copy of each message that may start."""

from datetime import timedelta

from celery_safeguards.db import schema, sql
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.timestamps import span

REMEMBERED_FOR = timedelta(days=7)
EXPIRED_AT_ONCE = 5000


def _table(connection: Connection) -> str:
    return schema.table(connection, schema.STARTS)


def claim(connection: Connection, message: int, copy: int) -> bool:
    """Whether this copy is the first to ask. It may ask again, when the broker redelivers it."""
    if schema.find(connection) is None:
        return True
    inserted = sql.execute(
        connection,
        f"INSERT INTO {_table(connection)} "
        f"(id, copy, started_at) VALUES (%s, %s, {sql.now(connection)}) "
        f"{sql.unless_present(connection)}",
        [message, copy],
    )
    if inserted and connection.vendor != "mysql":  # MySQL also counts a row that it only found.
        return True
    first = sql.fetch(connection, f"SELECT copy FROM {_table(connection)} WHERE id = %s", [message])
    return not first or first[0][0] == copy


def hand_over(connection: Connection, message: int, copy: int) -> None:
    """A redelivered copy is being parked: the copy made from its row must be free to start."""
    sql.execute(
        connection, f"DELETE FROM {_table(connection)} WHERE id = %s AND copy = %s", [message, copy]
    )


def expire(connection: Connection) -> bool:
    """Delete one batch of old records. True if there may be more."""
    old = sql.fetch(
        connection,
        f"SELECT id FROM {_table(connection)} WHERE started_at < {sql.now(connection)} - %s "
        f"LIMIT {EXPIRED_AT_ONCE}",
        [span(REMEMBERED_FOR.total_seconds())],
    )
    if old:
        ids = sql.integers(row[0] for row in old)
        sql.execute(connection, f"DELETE FROM {_table(connection)} WHERE id IN ({ids})")
    return len(old) == EXPIRED_AT_ONCE
