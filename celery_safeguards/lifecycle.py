"""Each change of state of a stored message.

A publisher owns a row by lease: `owner` is its token, and `due_at` is when the lease ends. That
needs no lock or open transaction, so it is the same on every database and behind PgBouncer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from celery_safeguards.db import schema, sql, starts
from celery_safeguards.db.rows import FORMAT, RawRow, Row, State
from celery_safeguards.db.schema import REVOCATIONS
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import SECOND, span

_TYPES = {
    "id": "int8",
    "format": "int2",
    **dict.fromkeys(["namespace", "state", "task", "task_id", "queue", "shape", "reason"], "text"),
    "attempts": "int4",
    "owner": "int8",
    "size": "int8",
    "marks": "text",
    "envelope": "text",
    "body": "bytea",
    "created_at": "int8",
    "due_at": "int8",
}
_COLUMNS = ", ".join(_TYPES)
_VALUES = f"({sql.placeholders(len(_TYPES))})"
# No need to wait for the disk: if a crash undoes a DELETE, the task is sent twice, not lost.
_UNHURRIED = "AND set_config('synchronous_commit', 'off', true) = 'off'"
# A row of a newer format is left for a newer worker.
_OURS = f"namespace = %s AND format <= {FORMAT}"


def _table(connection: Connection) -> str:
    return schema.table(connection, schema.MESSAGES)


def size_of(row: Row) -> int:
    return len(row.message.body) + len(row.envelope)


def fits(connection: Connection, row: Row) -> bool:
    """MySQL drops the connection, and with it the transaction, over a statement that is too big."""
    if connection.vendor != "mysql" or (size := size_of(row)) < sql.BATCH_BYTES // 4:
        return True
    # Escaping can double the size.
    return bool(2 * size + 2**16 < sql.fetch(connection, "SELECT @@max_allowed_packet")[0][0])


def _untimed(namespace: str, row: Row) -> list[Any]:
    message = row.message
    shape = message.header.shape or ""
    return [
        row.id,
        FORMAT,
        namespace,
        row.state,
        printable(message.task),
        printable(str(message.task_id)),
        printable(message.queue),
        shape if printable(shape) == shape else "",
        row.reason,
        row.attempts,
        row.owner,
        size_of(row),
        message.header.dump(),
        row.envelope,
        message.body_bytes(),
    ]


def _values(namespace: str, row: Row, now: int) -> list[Any]:
    due_at = None if row.delay is None else now + span(row.delay)
    return [*_untimed(namespace, row), row.created_at or now, due_at]


def insert(connection: Connection, namespace: str, rows: Sequence[Row]) -> int:
    """Write new rows in the open transaction. Returns the instant of writing."""
    if connection.vendor == "postgresql" and len(rows) == 1:
        now = sql.now(connection)
        statement = (
            f"INSERT INTO {_table(connection)} ({_COLUMNS}) VALUES "
            f"({sql.placeholders(len(_TYPES) - 2)}, {now}, {now} + %s) RETURNING created_at"
        )
        return int(sql.fetch(connection, statement, _timed(namespace, rows[0]))[0][0])
    at = sql.clock(connection)
    if sql.has_psycopg3(connection) and not sql.in_pipeline(connection):
        with (
            connection.wrap_database_errors,
            sql.cursor(connection).copy(
                f"COPY {_table(connection)} ({_COLUMNS}) FROM STDIN (FORMAT BINARY)"
            ) as copy,
        ):
            copy.set_types(list(_TYPES.values()))
            for row in rows:
                copy.write_row(_values(namespace, row, at))
    else:
        _insert_batches(connection, namespace, rows, at, "")
    return at


def _timed(namespace: str, row: Row) -> list[Any]:
    return [*_untimed(namespace, row), span(row.delay or 0)]


def clock_once_unlocked(connection: Connection) -> int:
    """Read the clock. If the table is locked, as by a migration, wait here and not in a write."""
    statement = f"SELECT {sql.now(connection)}, COUNT(*) FROM {_table(connection)} WHERE id = 0"
    return int(sql.fetch(connection, statement)[0][0])


def keep(
    connection: Connection,
    namespace: str,
    rows: Sequence[Row],
    before_commit: Callable[[], None] = lambda: None,
) -> None:
    """Write rows in a transaction of our own. Writing one again changes nothing."""
    # Without one, a blocked INSERT would go through after its writer has left.
    schema.require(connection)
    with sql.transaction(connection):
        _insert_batches(
            connection, namespace, rows, sql.clock(connection), sql.unless_present(connection)
        )
        for header in (row.message.header for row in rows):
            if header.once is not None and header.copy is not None:
                starts.hand_over(connection, header.once, header.copy)
        before_commit()


def _insert_batches(
    connection: Connection, namespace: str, rows: Sequence[Row], now: int, ending: str
) -> None:
    for batch in sql.batches((row, size_of(row)) for row in rows):
        statement = (
            f"INSERT INTO {_table(connection)} "
            f"({_COLUMNS}) VALUES {', '.join([_VALUES] * len(batch))} {ending}"
        )
        params = [value for row in batch for value in _values(namespace, row, now)]
        sql.execute(connection, statement, params)


def seconds_until_due(connection: Connection, namespace: str) -> float | None:
    first = sql.fetch(
        connection,
        f"SELECT due_at - {sql.now(connection)} FROM {_table(connection)} "
        f"WHERE {_OURS} AND due_at IS NOT NULL ORDER BY due_at LIMIT 1",
        [namespace],
    )
    return first[0][0] / SECOND if first else None


def claim_due(connection: Connection, namespace: str, owner: int, lease: float) -> list[RawRow]:
    """Take one batch of the rows that are due, oldest first."""
    is_due = f"due_at <= {sql.now(connection)}"
    due = sql.fetch(
        connection,
        f"SELECT id, size FROM {_table(connection)} WHERE {_OURS} AND {is_due} "
        f"ORDER BY due_at, id LIMIT {sql.BATCH_ROWS}",
        [namespace],
    )
    return _claim(connection, next(sql.batches(due), []), is_due, owner, lease)


def claim(connection: Connection, ids: Sequence[int], owner: int, lease: float) -> list[RawRow]:
    """Take these rows, due or not, except those that someone is sending."""
    is_free = f"format <= {FORMAT} AND (owner IS NULL OR due_at <= {sql.now(connection)})"
    return _claim(connection, ids, is_free, owner, lease)


def _claim(
    connection: Connection, ids: Sequence[int], condition: str, owner: int, lease: float
) -> list[RawRow]:
    if not ids:
        return []
    among = sql.id_among(connection, ids)
    # The condition is tested again under the row's lock, so only one claimant wins.
    # Its own rows count too, for a second try after a lost answer.
    take = (
        f"UPDATE {_table(connection)} "
        f"SET owner = {owner:d}, due_at = {sql.now(connection)} + {span(lease)} "
        f"WHERE {among} AND ({condition} OR owner = {owner:d})"
    )
    columns = "id, state, task, task_id, queue, attempts, created_at, marks, envelope, body"
    if connection.vendor == "postgresql":
        won = sql.fetch(connection, f"{take} RETURNING {columns}")
    else:
        sql.execute(connection, take)
        won = sql.fetch(
            connection,
            f"SELECT {columns} FROM {_table(connection)} WHERE {among} AND owner = {owner:d}",
        )
    by_id = {values[0]: RawRow(*values) for values in won}
    return [by_id[row_id] for row_id in ids if row_id in by_id]


def renew(connection: Connection, ids: Sequence[int], owner: int, lease: float) -> set[int]:
    """Extend a lease. Returns the rows that nobody else has taken meanwhile."""
    owned = f"id IN ({sql.integers(ids)}) AND owner = {owner:d}"
    statement = f"UPDATE {_table(connection)} SET due_at = {sql.now(connection)} + %s WHERE {owned}"
    if sql.execute(connection, statement, [span(lease)]) == len(ids):
        return set(ids)
    return {
        row[0]
        for row in sql.fetch(connection, f"SELECT id FROM {_table(connection)} WHERE {owned}")
    }


def delete(connection: Connection, ids: Sequence[int]) -> None:
    unhurried = _UNHURRIED if connection.vendor == "postgresql" else ""
    among = sql.id_among(connection, ids)
    sql.execute(connection, f"DELETE FROM {_table(connection)} WHERE {among} {unhurried}")


def give_back(connection: Connection, ids: Sequence[int], owner: int) -> None:
    """End a lease. Failed rows rest again, and the others are due at once."""
    sql.execute(
        connection,
        f"UPDATE {_table(connection)} SET owner = NULL, "
        f"due_at = CASE WHEN state = '{State.FAILED}' THEN NULL ELSE {sql.now(connection)} END "
        f"WHERE id IN ({sql.integers(ids)}) AND owner = %s",
        [owner],
    )


def postpone(
    connection: Connection, ids: Sequence[int], owner: int, reason: str, delay: float | None
) -> None:
    """Count a failed attempt to send. With no `delay`, it was the last."""
    if delay is None:
        outcome = f"state = '{State.FAILED}', due_at = NULL"
    else:
        outcome = f"due_at = {sql.now(connection)} + {span(delay)}"
    sql.execute(
        connection,
        f"UPDATE {_table(connection)} "
        f"SET owner = NULL, attempts = attempts + 1, reason = %s, {outcome} "
        f"WHERE id IN ({sql.integers(ids)}) AND owner = %s",
        [reason, owner],
    )


def parked_kinds(connection: Connection, namespace: str) -> Sequence[tuple[str, str, str]]:
    """Each (task, queue, shape) that is parked."""
    return sql.fetch(
        connection,
        f"SELECT DISTINCT task, queue, shape FROM {_table(connection)} "
        f"WHERE {_OURS} AND state = '{State.PARKED}'",
        [namespace],
    )


def release_parked(connection: Connection, namespace: str, kind: tuple[str, str, str]) -> int:
    """Make one kind of parked row due now."""
    now = sql.now(connection)
    return sql.execute(
        connection,
        f"UPDATE {_table(connection)} "
        f"SET due_at = {now} WHERE {_OURS} AND state = '{State.PARKED}' "
        f"AND task = %s AND queue = %s AND shape = %s AND owner IS NULL AND due_at > {now}",
        [namespace, *kind],
    )


def overdue_elsewhere(
    connection: Connection, namespace: str, seconds: float
) -> Sequence[tuple[str, int]]:
    """Other namespaces, each with its count of rows that have been due for this long."""
    return sql.fetch(
        connection,
        f"SELECT namespace, COUNT(*) FROM {_table(connection)} "
        f"WHERE (namespace < %s OR namespace > %s) "
        f"AND due_at < {sql.now(connection)} - %s GROUP BY namespace",
        [namespace, namespace, span(seconds)],
    )


def restart(connection: Connection, header: Mapping[int, str], owner: int) -> int:
    """End a lease: each row is due now, with these marks and no failed attempt."""
    cases = " ".join([f"WHEN {row_id:d} THEN %s" for row_id in header])
    stays_parked = f"WHEN state = '{State.PARKED}' THEN"
    return sql.execute(
        connection,
        f"UPDATE {_table(connection)} "
        f"SET owner = NULL, attempts = 0, due_at = {sql.now(connection)}, "
        f"marks = CASE id {cases} END, reason = CASE {stays_parked} reason ELSE '' END, "
        f"state = CASE {stays_parked} state ELSE '{State.WAITING}' END "
        f"WHERE id IN ({sql.integers(header)}) AND owner = %s",
        [*header.values(), owner],
    )


def delete_failed(connection: Connection, ids: Sequence[int]) -> int:
    """Leaves a row that someone has replayed meanwhile, or is replaying."""
    return sql.execute(
        connection,
        f"DELETE FROM {_table(connection)} WHERE id IN ({sql.integers(ids)}) "
        f"AND state = '{State.FAILED}' AND owner IS NULL",
    )


def delete_cutoffs(connection: Connection, keys: Sequence[str], until: int) -> int:
    """Leaves a scope that has been revoked again meanwhile."""
    return sql.execute(
        connection,
        f"DELETE FROM {REVOCATIONS} WHERE id IN ({sql.placeholders(len(keys))}) AND cutoff <= %s",
        [*keys, until],
    )
