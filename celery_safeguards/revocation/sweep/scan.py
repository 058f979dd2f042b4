"""Looking through the stored messages without claiming them: a claim overwrites the due time."""

from collections.abc import Sequence

from celery_safeguards.db import sql
from celery_safeguards.db.rows import FORMAT, RawRow, State
from celery_safeguards.db.schema import MESSAGES
from celery_safeguards.db.sql import Connection

PAGE = 5000


def page(connection: Connection, namespace: str, after: int) -> Sequence[tuple[int, int, str, str]]:
    """The next rows that are still to be sent, each as (id, size, task, marks)."""
    return sql.fetch(
        connection,
        f"SELECT id, size, task, marks FROM {MESSAGES} WHERE id > %s AND namespace = %s "
        f"AND format <= {FORMAT} AND state <> '{State.FAILED}' ORDER BY id LIMIT {PAGE}",
        [after, namespace],
    )


def peek(connection: Connection, ids: Sequence[int]) -> list[RawRow]:
    found = sql.fetch(
        connection,
        "SELECT id, state, task, task_id, queue, attempts, created_at, marks, envelope, body "
        f"FROM {MESSAGES} WHERE id IN ({sql.integers(ids)}) ORDER BY id",
    )
    return [RawRow(*columns) for columns in found]
