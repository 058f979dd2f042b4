"""The record of each worker's process, and the lock that its database sessions hold."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import NamedTuple

from django.db import DatabaseError

from celery_safeguards.db import schema, sql
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span

BEAT_EVERY = 10
#: Seconds without a beat after which nobody counts on a worker to do its share.
STALE_AFTER = 3 * BEAT_EVERY
#: Seconds for which a dead worker's record stays, for the rows in a database that is away.
KEEP_DEAD_FOR = 3600


@dataclass
class Facts:
    #: The queues that it consumes, or did until it began to shut down.
    queues: list[str] = field(default_factory=list)
    concurrency: int = 0
    prefetch: int = 0
    is_stopping: bool = False
    #: While it has no connection to the broker, the threads that do its share are stopped.
    is_reconnecting: bool = False
    #: Which signs of life it gives: a lock in the database, and its name in the broker.
    has_session: bool = False
    is_on_broker: bool = False
    #: Whether it answers Celery's remote control.
    can_be_asked: bool = True
    #: Where kombu notes the messages that it has taken from Redis, if anywhere.
    unacked_key: str = "unacked"

    @classmethod
    def load(cls, text: str) -> "Facts":
        """A later release may write more, and one that makes no sense must stop nothing."""
        try:
            given, usual = json.loads(text), cls()
            names = (each.name for each in fields(cls) if each.name in given)
            return cls(**{n: given[n] for n in names if type(given[n]) is type(getattr(usual, n))})
        except (KeyError, TypeError, ValueError):
            return cls()


class Record(NamedTuple):
    id: int
    origin: str
    hostname: str
    facts: Facts
    seen_at: int
    died_at: int | None


def _table(connection: Connection) -> str:
    return schema.table(connection, schema.WORKERS)


def register(connection: Connection, worker: int, namespace: str, origin: str) -> None:
    """A record with no facts, unless it has one."""
    sql.execute(
        connection,
        f"INSERT INTO {_table(connection)} (id, namespace, origin, hostname, facts, seen_at) "
        f"VALUES (%s, %s, %s, '', '', {sql.now(connection)}) {sql.unless_present(connection)}",
        [worker, namespace, origin],
    )


def beat(
    connection: Connection, worker: int, namespace: str, origin: str, hostname: str, facts: Facts
) -> None:
    update = (
        f"UPDATE {_table(connection)} SET seen_at = {sql.now(connection)}, died_at = NULL, "
        "origin = %s, hostname = %s, facts = %s WHERE id = %s"
    )
    params = [origin, printable(hostname), json.dumps(asdict(facts)), worker]
    if not sql.execute(connection, update, params):
        register(connection, worker, namespace, origin)
        sql.execute(connection, update, params)


def leave(connection: Connection, worker: int) -> None:
    sql.execute(connection, f"DELETE FROM {_table(connection)} WHERE id = %s", [worker])


def read(connection: Connection, namespace: str) -> tuple[int, list[Record]]:
    """The time, or 0 if there is no record, and the records in the order of their ids."""
    found = sql.fetch(
        connection,
        f"SELECT {sql.now(connection)}, id, origin, hostname, facts, seen_at, died_at "
        f"FROM {_table(connection)} WHERE namespace = %s ORDER BY id",
        [namespace],
    )
    records = [Record(*row[1:4], Facts.load(row[4]), *row[5:]) for row in found]  # type: ignore[call-arg]
    return found[0][0] if found else 0, records


def declare_dead(connection: Connection, record: Record) -> bool:
    """Unless it has given a beat since the record was read."""
    statement = (
        f"UPDATE {_table(connection)} SET died_at = {sql.now(connection)} "
        "WHERE id = %s AND seen_at = %s AND died_at IS NULL"
    )
    return bool(sql.execute(connection, statement, [record.id, record.seen_at]))


def forget_dead(connection: Connection) -> None:
    statement = f"DELETE FROM {_table(connection)} WHERE died_at < {sql.now(connection)} - %s"
    sql.execute(connection, statement, [span(KEEP_DEAD_FOR)])


def lock_session(connection: Connection, worker: int) -> bool:
    """Take the worker's lock, which ends with this session. False where that would prove nothing.

    Behind a pooler, the session that the server sees outlives the client's.
    """
    try:
        if connection.vendor == "postgresql":
            statement = f"SELECT pg_advisory_lock_shared({worker:d})"
            return sql.is_direct(connection) and bool(sql.fetch(connection, statement))
        if connection.vendor == "mysql":  # Its locks are exclusive, so each session has its own.
            first, second = (f"GET_LOCK('{name}', 0)" for name in _lock_names(worker))
            is_direct = f"CONNECTION_ID() = {connection.connection.thread_id():d}"
            statement = f"SELECT IF({is_direct}, IF({first}, 1, {second}), 0)"
            return bool(sql.fetch(connection, statement)[0][0])
    except DatabaseError:  # Some clusters have no such locks.
        if not connection.is_usable():
            raise
    return False


def without_session(connection: Connection, workers: Sequence[int]) -> set[int]:
    """Those whose lock nobody holds."""
    if not workers:
        return set()
    if connection.vendor == "postgresql":
        is_free = "pg_try_advisory_xact_lock(id)"
    else:
        is_free = " AND ".join(f"IS_FREE_LOCK(CONCAT('{_LOCK}', id, '.{n}'))" for n in range(2))
    among = sql.id_among(connection, workers)
    found = sql.fetch(connection, f"SELECT id, {is_free} FROM {_table(connection)} WHERE {among}")
    return {worker for worker, has_none in found if has_none}


_LOCK = "celery_safeguards."


def _lock_names(worker: int) -> list[str]:
    return [f"{_LOCK}{worker:d}.{n}" for n in range(2)]
