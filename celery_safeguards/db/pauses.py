"""Pauses. Each `pause` and `resume` adds a row, and a scope's last row counts.

So two transactions never wait for each other, or fail, at any isolation level.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from celery_safeguards.db import schema, sql
from celery_safeguards.db.scope_index import key
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span

#: Seconds in which the thread of each database sees a resume.
KEEP_RESUMES_FOR = 60


def record(connection: Connection, is_paused: Mapping[tuple[str, str], bool]) -> None:
    """Pause or resume each (namespace, scope)."""
    row = f"(%s, %s, %s, %s, {sql.now(connection)})"
    for batch in sql.chunks(is_paused.items()):
        sql.execute(
            connection,
            f"INSERT INTO {_table(connection)} (scope_key, namespace, scope, is_paused, made_at) "
            f"VALUES {', '.join([row] * len(batch))}",
            [value for name, paused in batch for value in (key(*name), *name, paused)],
        )


def paused_keys(connection: Connection, keys: Collection[int]) -> set[int]:
    """Those of these scopes that are paused. Before `migrate`, none can be."""
    if not keys or not schema.is_ready(connection):
        return set()
    last: dict[int, bool] = {}
    for some in sql.chunks(keys):
        among = sql.id_among(connection, some, "scope_key")
        statement = f"SELECT scope_key, is_paused FROM {_table(connection)} WHERE {among}"
        last.update(sql.fetch(connection, f"{statement} ORDER BY id"))
    return {scope_key for scope_key, is_paused in last.items() if is_paused}


def paused(connection: Connection, namespace: str, scopes: Iterable[str]) -> list[str]:
    by_key = {key(namespace, scope): scope for scope in scopes}
    return sorted(by_key[each] for each in paused_keys(connection, by_key))


def reason(scope: str) -> str:
    return printable(f"scope {scope!r} is paused", 2000)


def any_recorded(
    connection: Connection, namespace: str, scopes: Sequence[str]
) -> tuple[str, list[int]]:
    """An SQL expression, and its parameters: whether one of these scopes may be paused."""
    among = f"scope_key IN ({sql.placeholders(len(scopes))})"
    keys = [key(namespace, scope) for scope in scopes]
    return f"EXISTS (SELECT 1 FROM {_table(connection)} WHERE {among})", keys


def resumes(connection: Connection, namespace: str) -> dict[int, int]:
    """The scope of each recent resume, by the id of its row."""
    condition = "namespace = %s AND is_paused = FALSE"
    statement = f"SELECT id, scope_key FROM {_table(connection)} WHERE {condition}"
    return dict(sql.fetch(connection, statement, [namespace]))


def prune(connection: Connection, namespace: str) -> None:
    """Delete the rows that no longer count, and then old resumes."""
    table = _table(connection)
    select = f"SELECT id FROM {table} AS own WHERE namespace = %s AND"
    is_old = f"is_paused = FALSE AND made_at < {sql.now(connection)} - {span(KEEP_RESUMES_FOR)}"
    old = sql.fetch(connection, f"{select} {is_old}", [namespace])
    has_later = f"EXISTS (SELECT 1 FROM {table} WHERE scope_key = own.scope_key AND id > own.id)"
    # These go first, or a pause would count again.
    superseded = sql.fetch(connection, f"{select} {has_later} ORDER BY id", [namespace])
    for ids in sql.chunks(row_id for (row_id,) in (*superseded, *old)):
        sql.execute(connection, f"DELETE FROM {table} WHERE {sql.id_among(connection, ids)}")


def _table(connection: Connection) -> str:
    return schema.table(connection, schema.PAUSES)
