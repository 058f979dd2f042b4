"""A message as a row of the table, and the statements that write and read whole rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from os import urandom
from typing import Any, Final

from celery_safeguards.db import schema, sql
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header, Message
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import SECOND, span

FORMAT = 1
#: A row of a newer format is left for a newer worker.
IS_READABLE = f"format <= {FORMAT}"

#: What `Row.load` takes. The header's column is `marks`.
READ_COLUMNS = (
    *("id", "state", "task", "task_id", "queue", "reason", "attempts", "in_doubt", "created_at"),
    *("marks", "envelope", "body"),
)
# With their types on PostgreSQL, for COPY. The two times come last.
_WRITTEN = {
    "id": "int8",
    "format": "int2",
    "namespace": "text",
    "origin": "text",
    **dict.fromkeys(["state", "task", "task_id", "queue", "shape", "reason"], "text"),
    "attempts": "int4",
    "in_doubt": "bool",
    "owner": "int8",
    "size": "int8",
    "marks": "text",
    "envelope": "text",
    "body": "bytea",
    "created_at": "int8",
    "due_at": "int8",
}
_WRITTEN_COLUMNS = ", ".join(_WRITTEN)


class State:
    """`lifecycle` says what they mean."""

    WAITING: Final = "waiting"
    HELD: Final = "held"
    PARKED: Final = "parked"
    FAILED: Final = "failed"
    ALL: Final = (WAITING, HELD, PARKED, FAILED)


@dataclass(slots=True)
class Row:
    id: int
    state: str
    message: Message
    envelope: str
    #: For a new row: the seconds until it is due, or None for never.
    delay: float | None = 0
    owner: int | None = None
    reason: str = ""
    attempts: int = 0
    #: Whether the broker may have had it already, so that it may have run.
    in_doubt: bool = False
    created_at: int | None = None
    #: If the row is damaged: the kind of error. Its message then has its names, and no body.
    damage: str | None = None
    #: Whether the table has it, and whether a signal has said that the broker has it.
    is_stored: bool = True
    is_announced: bool = False

    @classmethod
    def load(cls, values: Sequence[Any]) -> "Row":
        row_id, state, task, task_id, queue, reason, attempts, in_doubt, *content = values
        created_at, text, envelope, body = content
        header, damage = stored_header(text, created_at), None
        try:
            message = Message.load(envelope, bytes(body), header)
        except Exception as error:  # Its text may quote the message.
            message, damage = Message.unreadable(task, task_id, queue, header), type(error).__name__
        row = cls(row_id, state, message, envelope, reason=reason, attempts=attempts, damage=damage)
        row.in_doubt, row.created_at = bool(in_doubt), created_at
        return row

    @property
    def size(self) -> int:
        return len(self.message.body) + len(self.envelope)


def random_id() -> int:
    """62 bits, which leaves room to count up from it. Not `random`: users seed that."""
    return int.from_bytes(urandom(8), "big") >> 2


def stored_header(text: str, created_at: int) -> Header:
    header = Header.load(text)
    if header.stamp is None and header.kept_at is None:
        header.stamp = created_at  # The INSERT that wrote the row also read the clock.
    return header


def table(connection: Connection) -> str:
    return schema.table(connection, schema.MESSAGES)


def in_batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    return sql.batches((row, row.size) for row in rows)


def fits(connection: Connection, row: Row) -> bool:
    """MySQL drops the connection, and with it the transaction, over a statement that is too big."""
    if connection.vendor != "mysql" or row.size < sql.BATCH_BYTES // 4:
        return True
    # Escaping can double the size.
    return bool(2 * row.size + 2**16 < sql.fetch(connection, "SELECT @@max_allowed_packet")[0][0])


def write(
    connection: Connection, namespace: str, origin: str, rows: Sequence[Row], *, once: bool = False
) -> int:
    """INSERT, in the quickest way. Returns the instant of writing.

    With `once`, a row whose id is there already stays as it is.
    """
    target = f"{table(connection)} ({_WRITTEN_COLUMNS})"
    if (
        connection.vendor == "postgresql"
        and len(rows) == 1
        and rows[0].delay is not None
        and not once
    ):
        clock = sql.now(connection)
        statement = (
            f"INSERT INTO {target} VALUES ({sql.placeholders(len(_WRITTEN) - 2)}, "
            f"{clock}, {clock} + %s) RETURNING created_at"
        )
        params = [*_untimed(namespace, origin, rows[0]), span(rows[0].delay)]
        return int(sql.fetch(connection, statement, params)[0][0])
    now = sql.clock(connection)
    if sql.has_psycopg3(connection) and not sql.in_pipeline(connection) and not once:
        statement = f"COPY {target} FROM STDIN (FORMAT BINARY)"
        with connection.wrap_database_errors, sql.cursor(connection).copy(statement) as copy:
            copy.set_types(list(_WRITTEN.values()))
            for row in rows:
                copy.write_row(_values(namespace, origin, row, now))
        return now
    ending = sql.unless_present(connection) if once else ""
    for batch in in_batches(rows):
        tuples = ", ".join([f"({sql.placeholders(len(_WRITTEN))})"] * len(batch))
        params = [value for row in batch for value in _values(namespace, origin, row, now)]
        sql.execute(connection, f"INSERT INTO {target} VALUES {tuples} {ending}", params)
    return now


def _untimed(namespace: str, origin: str, row: Row) -> list[object]:
    message = row.message
    call = message.header.call_signature or ""
    return [
        row.id,
        FORMAT,
        namespace,
        origin,
        row.state,
        printable(message.task),
        printable(str(message.task_id)),
        printable(message.queue),
        call if printable(call) == call else "",
        row.reason,
        row.attempts,
        row.in_doubt,
        row.owner,
        row.size,
        message.header.dump(),
        row.envelope,
        message.body_bytes(),
    ]


def _values(namespace: str, origin: str, row: Row, now: int) -> list[object]:
    due_at = None if row.delay is None else now + span(row.delay)
    return [*_untimed(namespace, origin, row), row.created_at or now, due_at]


def clock_once_unlocked(connection: Connection) -> int:
    """Read the clock. If the table is locked, as by a migration, wait here and not in a write."""
    statement = f"SELECT {sql.now(connection)}, COUNT(*) FROM {table(connection)} WHERE id = 0"
    return int(sql.fetch(connection, statement)[0][0])


def parked_calls(connection: Connection, namespace: str) -> Sequence[tuple[str, str, str]]:
    """Each (task, queue, call signature) that is parked."""
    return sql.fetch(
        connection,
        f"SELECT DISTINCT task, queue, shape FROM {table(connection)} "
        f"WHERE namespace = %s AND {IS_READABLE} AND state = '{State.PARKED}'",
        [namespace],
    )


def origins(connection: Connection, namespace: str) -> dict[str, float | None]:
    """Each origin that rows have, with the seconds until one of them is due, if any will be."""
    name = table(connection)
    first_due = (
        f"SELECT due_at FROM {name} WHERE namespace = %s AND origin = first_row.origin "
        f"AND due_at IS NOT NULL AND {IS_READABLE} ORDER BY due_at LIMIT 1"
    )
    found: dict[str, float | None] = {}
    # One step through the index for each origin. DISTINCT would read every row.
    while step := sql.fetch(
        connection,
        f"SELECT origin, ({first_due}) - {sql.now(connection)} FROM (SELECT origin FROM {name} "
        f"WHERE namespace = %s AND origin {'>' if found else '>='} %s ORDER BY origin LIMIT 1) "
        "AS first_row",
        [namespace, namespace, next(reversed(found), "")],
    ):
        [(origin, wait)] = step
        found[origin] = None if wait is None else wait / SECOND
    return found


def overdue_elsewhere(
    connection: Connection, namespace: str, seconds: float
) -> Sequence[tuple[str, int]]:
    """Other namespaces, each with its count of rows that have been due for this long."""
    return sql.fetch(
        connection,
        f"SELECT namespace, COUNT(*) FROM {table(connection)} "
        f"WHERE (namespace < %s OR namespace > %s) "
        f"AND due_at < {sql.now(connection)} - %s GROUP BY namespace",
        [namespace, namespace, span(seconds)],
    )


def any_newer(connection: Connection, namespace: str, origin: str, instant: int) -> bool:
    condition = "namespace = %s AND origin = %s AND created_at > %s"
    statement = f"SELECT 1 FROM {table(connection)} WHERE {condition} LIMIT 1"
    return bool(sql.fetch(connection, statement, [namespace, origin, instant]))
