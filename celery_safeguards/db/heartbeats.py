"""Which workers and relays are alive."""

from celery_safeguards.db import schema, sql
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span

BEAT_EVERY = 10
ALIVE_FOR = 3 * BEAT_EVERY


def _table(connection: Connection) -> str:
    return schema.table(connection, schema.HEARTBEATS)


def beat(
    connection: Connection,
    worker: int,
    namespace: str,
    origin: str,
    hostname: str,
    capabilities: str,
) -> None:
    """A worker whose capabilities change takes a new id, so readers can cache them by id."""
    table, now = _table(connection), sql.now(connection)
    update = f"UPDATE {table} SET seen_at = {now}, origin = %s WHERE id = %s"
    if sql.execute(connection, update, [origin, worker]):
        return
    sql.execute(
        connection,
        f"INSERT INTO {table} (id, namespace, origin, hostname, abilities, seen_at) "
        f"VALUES (%s, %s, %s, %s, %s, {now}) {sql.unless_present(connection)}",
        [worker, namespace, origin, printable(hostname), capabilities],
    )


def leave(connection: Connection, worker: int) -> None:
    sql.execute(connection, f"DELETE FROM {_table(connection)} WHERE id = %s", [worker])


def forget_dead(connection: Connection) -> None:
    statement = f"DELETE FROM {_table(connection)} WHERE seen_at < {sql.now(connection)} - %s"
    sql.execute(connection, statement, [span(10 * ALIVE_FOR)])


def alive(connection: Connection, namespace: str, within: float = ALIVE_FOR) -> dict[int, str]:
    """Each one's id, with its origin."""
    statement = (
        f"SELECT id, origin FROM {_table(connection)} "
        f"WHERE namespace = %s AND seen_at > {sql.now(connection)} - %s"
    )
    return dict(sql.fetch(connection, statement, [namespace, span(within)]))


def capabilities(connection: Connection, workers: list[int]) -> dict[int, str]:
    among = sql.id_among(connection, workers)
    return dict(
        sql.fetch(connection, f"SELECT id, abilities FROM {_table(connection)} WHERE {among}")
    )
