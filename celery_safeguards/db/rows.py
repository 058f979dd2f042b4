"""A message as a row of the table, and the statements that write and read whole rows."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import chain
from operator import attrgetter
from os import urandom
from typing import Any, Final

from celery_safeguards.db import schema, scope_index, sql
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header, Message
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import SECOND, span

#: A tracked task's row. Any other has format 1, which release 0.1 can send.
FORMAT = 2
#: A row of a newer format is left for a newer worker.
IS_READABLE = f"format <= {FORMAT}"
#: Bytes past which a row has no body, if it is written once the broker has its message.
MAX_RECORDED_BODY = 256 * 2**10
#: The same where the body has later steps or errbacks, which could not be ended without it.
MAX_RECORDED_WORKFLOW = 4 * 2**20
#: The mean bytes of rows that are written as JSON, which makes several copies of each.
MAX_SIZE_IN_JSON = 16 * 2**10

#: What `Row.load` takes. The header's column is `marks`.
READ_COLUMNS = (
    *("id", "state", "task", "task_id", "queue", "reason", "attempts", "in_doubt", "created_at"),
    *("pinned", "is_revoked", "aged_from", "marks", "envelope", "body"),
)
# With their types on PostgreSQL, for COPY. The three times come last.
_WRITTEN = {
    "id": "int8",
    "format": "int2",
    "namespace": "text",
    "origin": "text",
    **dict.fromkeys(["state", "task", "task_id", "queue", "shape", "reason"], "text"),
    "parent_id": "text",
    "called_ago": "int8",
    "attempts": "int4",
    "in_doubt": "bool",
    "once": "bool",
    "is_revoked": "bool",
    "owner": "int8",
    "size": "int8",
    "marks": "text",
    "envelope": "text",
    "body": "bytea",
    "created_at": "int8",
    "due_at": "int8",
    "aged_from": "int8",
}
_WRITTEN_COLUMNS = ", ".join(_WRITTEN)
_RECORD_TYPE = ", ".join(f"{name} {kind}" for name, kind in _WRITTEN.items())


class State:
    """`lifecycle` says what they mean."""

    WAITING: Final = "waiting"
    HELD: Final = "held"
    PARKED: Final = "parked"
    PAUSED: Final = "paused"
    FAILED: Final = "failed"
    QUEUED: Final = "queued"
    RUNNING: Final = "running"
    SUCCEEDED: Final = "succeeded"
    ERRORED: Final = "errored"
    REVOKED: Final = "revoked"
    PASSED: Final = "passed"

    #: Only the table has these tasks. Counts and actions cover them, unless others are named.
    STORED: Final = (WAITING, HELD, PARKED, FAILED)
    ENDED: Final = (SUCCEEDED, ERRORED, REVOKED, PASSED)
    #: These will run, with nobody's help but a `resume`.
    PENDING: Final = (WAITING, HELD, PARKED, PAUSED, QUEUED, RUNNING)
    #: A worker of ours has started these.
    STARTED: Final = (RUNNING, SUCCEEDED, ERRORED)
    #: Those that users see.
    ALL: Final = (*STORED, PAUSED, QUEUED, RUNNING, SUCCEEDED, ERRORED, REVOKED)


#: Of the rows that are due. One in another state is so only if its owner has vanished.
IS_SENDABLE = f"{IS_READABLE} AND (state IN {State.STORED} OR owner IS NOT NULL)"


class Holder:
    """What the column `worker` says in place of a worker's id."""

    NOBODY: Final = 0
    #: Its process has gone.
    DEAD: Final = -1
    #: Its worker has lost the broker, or has died where no other can see what it left unacked.
    DISCONNECTED: Final = -2


class IfLost:
    """What becomes of a running task whose process has gone."""

    RESTART: Final = "restart"
    FAIL: Final = "fail"
    #: Celery has ended its result and its workflow already.
    RECORD: Final = "record"


@dataclass(slots=True)
class Row:
    id: int
    state: str
    message: Message
    envelope: str
    #: For a new row: the seconds until it is due, or None for never.
    delay: float | None = 0
    #: For a new row: for how many seconds the broker has had it, if it has.
    age: float | None = None
    owner: int | None = None
    reason: str = ""
    attempts: int = 0
    #: Whether the broker may have had it already, so that it may have run.
    in_doubt: bool = False
    created_at: int | None = None
    #: For a new row: the seconds since its task was called.
    called_ago: float = 0
    #: Whether its id was revoked through Celery.
    is_revoked: bool = False
    #: If the row is damaged: the kind of error. Its message then has its names, and no body.
    damage: str | None = None
    #: Whether the table has it, and whether a signal has said that the broker has it.
    is_stored: bool = True
    is_announced: bool = False

    @classmethod
    def load(cls, values: Sequence[Any]) -> "Row":
        row_id, state, task, task_id, queue, reason, attempts, in_doubt, *content = values
        created_at, is_pinned, is_revoked, aged_from, text, envelope, body = content
        header, damage = stored_header(text, created_at), None
        try:
            message = Message.load(envelope, bytes(body), header)
        except Exception as error:  # Its text may quote the message.
            message, damage = Message.unreadable(task, task_id, queue, header), type(error).__name__
        if is_pinned:
            message.pin_to(queue)
        row = cls(row_id, state, message, envelope, reason=reason, attempts=attempts, damage=damage)
        row.in_doubt, row.is_revoked, row.created_at = bool(in_doubt), bool(is_revoked), created_at
        if row.is_tracked and (in_doubt or aged_from is not None):
            header.resent = True
        return row

    @classmethod
    def of_sent(cls, message: Message, age: float = 0, envelope: str = "") -> "Row":
        """The record of a tracked message that the broker has had for `age` seconds."""
        token = message.header.token
        assert token is not None
        limit = MAX_RECORDED_BODY if message.header.routes is None else MAX_RECORDED_WORKFLOW
        if len(message.body) > limit:
            message = replace(message, body=b"")
        envelope = envelope or message.envelope()
        return cls(token, State.QUEUED, message, envelope, delay=None, age=age)

    @property
    def is_tracked(self) -> bool:
        """Whether it stays until its task has ended, and not only until the broker has it."""
        return self.message.header.token == self.id

    @property
    def size(self) -> int:
        return len(self.message.body) + len(self.envelope)


def random_id() -> int:
    """62 bits, which leaves room to count up from it. Not `random`: users seed that."""
    return int.from_bytes(urandom(8), "big") >> 2


def derived_id(*parts: object) -> int:
    return int.from_bytes(blake2b(ascii(parts).encode(), digest_size=8).digest(), "big") >> 2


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
    connection: Connection,
    namespace: str,
    origin: str,
    rows: Sequence[Row],
    *,
    once: bool = False,
    may_skip_disk: bool = False,
) -> int:
    """INSERT, in the quickest way. Returns the instant of writing.

    With `once`, a row whose id is there already stays as it is, and the instant may be 0.
    Two writers of the same rows would deadlock, unless both take the rows by id, then their scopes.
    """
    ending = sql.unless_present(connection) if once else ""
    scopes = {row.id: row.message.header.scopes for row in rows if row.message.header.scopes}
    is_postgresql = connection.vendor == "postgresql"
    if len(rows) == 1 and (is_postgresql or (sql.is_mariadb(connection) and not scopes)):
        statement, params = _insertion(connection, namespace, origin, rows[0], ending)
        if may_skip_disk:
            statement += f", {sql.without_waiting_for_disk(connection)}"
        # In one round trip. PostgreSQL runs a WITH that nothing reads after its main statement.
        if entries := scopes and scope_index.entries(namespace, scopes):
            indexing = scope_index.insertion(connection, ", ".join(["(%s, %s, %s)"] * len(entries)))
            statement, params = (
                f"WITH scopes AS ({indexing}) {statement}",
                [*chain(*entries), *params],
            )
        written = sql.fetch(connection, statement, params)
        return int(written[0][0]) if written else 0
    with sql.transaction(connection) if scopes else nullcontext():
        now = sql.clock(connection)
        for batch in in_batches(sorted(rows, key=attrgetter("id"))):
            values = [_values(namespace, origin, row, now) for row in batch]
            are_small = sum(row.size for row in batch) < len(batch) * MAX_SIZE_IN_JSON
            _insert(connection, values, ending, are_small)
        scope_index.add(connection, namespace, scopes)
    return now


def _insertion(
    connection: Connection, namespace: str, origin: str, row: Row, ending: str
) -> tuple[str, list[object]]:
    """One statement that also reads the clock."""
    clock, offset = sql.now(connection), "%s::int8" if connection.vendor == "postgresql" else "%s"
    statement = (
        f"INSERT INTO {table(connection)} ({_WRITTEN_COLUMNS}) "
        f"VALUES ({sql.placeholders(len(_WRITTEN) - 3)}, "
        f"{clock if row.created_at is None else 0} + {offset}, {clock} + {offset}, "
        f"{clock} + {offset}) {ending} RETURNING {clock}"
    )
    return statement, _values(namespace, origin, row, 0)


def _insert(
    connection: Connection, values: list[list[object]], ending: str, are_small: bool
) -> None:
    target = f"{table(connection)} ({_WRITTEN_COLUMNS})"
    if sql.has_psycopg3(connection) and not sql.in_pipeline(connection) and not ending:
        statement = f"COPY {target} FROM STDIN (FORMAT BINARY)"
        with connection.wrap_database_errors, sql.cursor(connection).copy(statement) as copy:
            copy.set_types(list(_WRITTEN.values()))
            for each in values:
                copy.write_row(each)
        return
    params: list[object]
    if connection.vendor == "postgresql" and are_small:  # Its drivers are slow with many values.
        source = f"SELECT * FROM json_to_recordset(%s) AS new ({_RECORD_TYPE})"
        records = [dict(zip(_WRITTEN, each, strict=True)) for each in values]
        params = [json.dumps(records, default=lambda body: f"\\x{body.hex()}")]
    else:
        source = "VALUES " + ", ".join([f"({sql.placeholders(len(_WRITTEN))})"] * len(values))
        params = [value for each in values for value in each]
    sql.execute(connection, f"INSERT INTO {target} {source} {ending}", params)


def _values(namespace: str, origin: str, row: Row, now: int) -> list[object]:
    message, sent_at = row.message, now - span(row.age or 0)
    return [
        row.id,
        FORMAT if row.is_tracked else 1,
        namespace,
        origin,
        row.state,
        printable(message.task),
        printable(str(message.task_id)),
        printable(message.queue),
        shape_of(message),
        row.reason,
        printable(str(message.headers.get("parent_id") or "")),
        span(row.called_ago),
        row.attempts,
        row.in_doubt,
        message.header.once is not None,
        row.is_revoked,
        row.owner,
        row.size if message.body else 0,  # Its column also says whether it can be replayed.
        message.header.dump(),
        row.envelope,
        message.body_bytes(),
        row.created_at or sent_at,
        None if row.delay is None else now + span(row.delay),
        None if row.age is None else sent_at,
    ]


def shape_of(message: Message) -> str:
    call = message.header.call_signature or ""
    return call if printable(call) == call else ""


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
        f"AND due_at IS NOT NULL AND {IS_SENDABLE} ORDER BY due_at LIMIT 1"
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


def queues_with(
    connection: Connection, namespace: str, state: str, holder: int = Holder.NOBODY
) -> list[str]:
    """The queues of the rows in this state and with this holder. One step in the index for each."""
    found: list[str] = []
    while step := sql.fetch(
        connection,
        f"SELECT queue FROM {table(connection)} WHERE state = %s AND namespace = %s "
        f"AND worker = {holder:d} AND queue {'>' if found else '>='} %s "
        "ORDER BY queue LIMIT 1",
        [state, namespace, found[-1] if found else ""],
    ):
        found.append(step[0][0])
    return found


def with_worker(
    connection: Connection, namespace: str, state: str, worker: int
) -> dict[int, int | None]:
    """The id and the claim of each row in this state that a worker, or a `Holder`, has."""
    condition = f"state = %s AND namespace = %s AND worker = {worker:d} AND {IS_READABLE}"
    statement = f"SELECT id, claim FROM {table(connection)} WHERE {condition}"
    return dict(sql.fetch(connection, statement, [state, namespace]))


def holders(
    connection: Connection, namespace: str, state: str, after: int = Holder.NOBODY
) -> Iterator[tuple[int, str]]:
    """Each worker or paused scope that has rows in this state, with the origin of one."""
    while step := sql.fetch(
        connection,
        f"SELECT worker, origin FROM {table(connection)} WHERE state = %s AND namespace = %s "
        f"AND worker > {after:d} ORDER BY worker LIMIT 1",
        [state, namespace],
    ):
        [(after, origin)] = step
        yield after, origin


def workers_with_rows(connection: Connection, namespace: str) -> dict[int, str]:
    """Each worker that holds or runs a task, with the origin of one of those."""
    states = (State.QUEUED, State.RUNNING)
    return dict(chain(*(holders(connection, namespace, state) for state in states)))


def count_pending(connection: Connection, namespace: str, scope: str) -> int:
    statement = (
        f"SELECT COUNT(*) FROM {scope_index.qualified_name(connection)} AS entry "
        f"JOIN {table(connection)} AS message ON message.id = entry.row_id "
        f"WHERE scope_key = {scope_index.key(namespace, scope):d} AND namespace = %s "
        f"AND state IN {State.PENDING} AND (format > 1 OR marks LIKE %s)"
    )
    # A tracked task may wait in a row that is not its own, as after a nack.
    return int(sql.fetch(connection, statement, [namespace, '%"token":%'])[0][0])


def task_ids_in(
    connection: Connection, states: Collection[str], task_ids: Collection[str]
) -> set[str]:
    """Those of these ids that have a row in one of these states."""
    # By id alone, or the planner may read every row in those states.
    select = f"SELECT task_id, state FROM {table(connection)} WHERE task_id IN"
    return {
        task_id
        for some in sql.chunks(task_ids)
        for task_id, state in sql.fetch(
            connection, f"{select} ({sql.placeholders(len(some))})", some
        )
        if state in states and task_id in task_ids  # MySQL may ignore case.
    }


def created_at(connection: Connection, row_id: int) -> int | None:
    found = sql.fetch(
        connection, f"SELECT created_at FROM {table(connection)} WHERE id = {row_id:d}"
    )
    return found[0][0] if found else None


def succeeded_at(connection: Connection, namespace: str, queue: str, *, last: bool) -> int | None:
    """When a task of this queue first succeeded, or last."""
    condition = f"state = %s AND namespace = %s AND worker = {Holder.NOBODY} AND queue = %s"
    statement = (
        f"SELECT ended_at FROM {table(connection)} WHERE {condition} "
        f"ORDER BY aged_from {'DESC' if last else ''} LIMIT 1"
    )
    found = sql.fetch(connection, statement, [State.SUCCEEDED, namespace, queue])
    return found[0][0] if found else None
