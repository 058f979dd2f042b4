"""Release 0.1's record of `once=True` tasks, which its workers use until they are replaced."""

from datetime import timedelta

from celery_safeguards import conf
from celery_safeguards.db import schema, sql
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.timestamps import span

REMEMBERED_FOR = timedelta(days=7)
EXPIRED_AT_ONCE = 5000
# In place of a copy: the task's row says which one may start.
_CLAIMED = 0


def _table(connection: Connection) -> str:
    return schema.table(connection, schema.STARTS)


def is_first(connection: Connection, message: int, copy: int) -> bool:
    """Whether no worker of release 0.1 has started another copy. It tells those that are alive.

    Before the migration that adds claims, this table is the only record.
    """
    if (found := schema.find(connection)) is None:
        return True
    table, is_needed, written = _table(connection), "TRUE", copy
    if found.is_current:
        beats = schema.table(connection, schema.HEARTBEATS)
        is_needed, written = f"EXISTS (SELECT 1 FROM {beats} WHERE origin = '')", _CLAIMED
    statement = f"SELECT (SELECT copy FROM {table} WHERE id = {message:d}), {is_needed}"
    [(first, must_write)] = sql.fetch(connection, statement)
    if first is None and must_write:
        sql.execute(
            connection,
            f"INSERT INTO {table} (id, copy, started_at) VALUES "
            f"({message:d}, {written:d}, {sql.now(connection)}) {sql.unless_present(connection)}",
        )
        [(first, _)] = sql.fetch(connection, statement)
    return first in (None, copy, _CLAIMED)


def forget(connection: Connection, message: int) -> None:
    """It has not started after all."""
    sql.execute(connection, f"DELETE FROM {_table(connection)} WHERE id = {message:d}")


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


def extra_stay() -> int:
    """By how much a `once=True` task's ended row outstays any other's."""
    return span(max(REMEMBERED_FOR.total_seconds() - conf.settings().keep_for, 0))
