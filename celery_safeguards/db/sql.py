"""What differs between PostgreSQL, MySQL and SQLite: statements, clocks and transactions."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from time import time_ns
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

from django.db import Error

from celery_safeguards.compat import django as compat
from celery_safeguards.utils.threads import PerProcess
from celery_safeguards.utils.timestamps import SECOND

T = TypeVar("T")
Connection: TypeAlias = compat.Connection
Params: TypeAlias = Sequence[object]

BATCH_ROWS = 1000
BATCH_BYTES = 4 * 2**20

# The time of the statement, not of its transaction, whatever the session's time zone.
# Functions are parsed faster than an operator and a cast.
_CLOCKS = {
    "postgresql": "int8(float8mul(date_part('epoch', statement_timestamp()), '1e6'))",
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
}
VENDORS = frozenset({*_CLOCKS, "sqlite"})
# Both versions of psycopg give these as `info.transaction_status`.
_IDLE, _IN_ERROR, _LOST = 0, 3, 4
# PostgreSQL's and MySQL's.
_DEADLOCK_CODES = ("40P01", 1213)
# On a connection of our own, which has one session and one thread at a time: its last statement.
_LAST = "safeguards_last"
# Set inside `transaction`. On MySQL nothing else tells, and a second BEGIN would commit the first.
_HAS_BEGUN = "safeguards_has_begun"


class _HostClock:
    """SQLite's own clock counts milliseconds, and ties. Its host is this one."""

    def __init__(self) -> None:
        self._last = 0
        self._lock = threading.Lock()

    def read(self) -> int:
        with self._lock:
            now = time_ns() // 1000
            self._last = self._last + 1 if 0 <= self._last - now < SECOND else now
            return self._last


_host_clock: PerProcess[_HostClock] = PerProcess(_HostClock)


def now(connection: Connection) -> str:
    """An SQL expression for the current instant."""
    return _CLOCKS.get(connection.vendor) or str(_host_clock().read())


def clock(connection: Connection) -> int:
    if connection.vendor == "sqlite":
        return _host_clock().read()
    return int(fetch(connection, f"SELECT {now(connection)}")[0][0])


def has_psycopg3(connection: Connection) -> bool:
    return bool(compat.driver_of(connection).__name__ == "psycopg")


def is_mariadb(connection: Connection) -> bool:
    return getattr(connection, "mysql_is_mariadb", False)


def cursor(connection: Connection) -> Any:
    # The driver's cursor: Django's would show task arguments to DEBUG logging and to tracers.
    if connection.connection is None:
        connection.ensure_connection()
    if has_psycopg3(connection):  # This one keeps the parameters out of the statement's text.
        return compat.driver_of(connection).Cursor(connection.connection)
    return connection.create_cursor()


def is_direct(connection: Connection) -> bool:
    """Whether PostgreSQL's session is this connection's own, and not a pooler's."""
    pid = connection.connection.info.backend_pid
    return bool(fetch(connection, "SELECT pg_backend_pid()")[0][0] == pid)


def start_preparing(connection: Connection) -> None:
    """Let psycopg prepare what a connection of our own repeats, unless the settings decide that."""
    if has_psycopg3(connection):
        vars(connection)[_LAST] = SimpleNamespace(cursor=cursor(connection), statement="")
    if _may_choose_preparing(connection) and is_direct(connection):
        connection.connection.prepare_threshold = 2


def stop_preparing(connection: Connection) -> None:
    if _may_choose_preparing(connection):
        connection.connection.prepare_threshold = None  # Django's default.


def _may_choose_preparing(connection: Connection) -> bool:
    return (
        has_psycopg3(connection) and "prepare_threshold" not in connection.settings_dict["OPTIONS"]
    )


def in_pipeline(connection: Connection) -> bool:
    session = connection.connection
    return session is not None and has_psycopg3(connection) and bool(session.info.pipeline_status)


def _synced(connection: Connection) -> AbstractContextManager[object]:
    # In the caller's psycopg pipeline a statement would be left pending, and fail theirs.
    return connection.connection.pipeline() if in_pipeline(connection) else nullcontext()


def fetch(connection: Connection, statement: str, params: Params = ()) -> Sequence[Any]:
    with connection.wrap_database_errors:
        rows: Sequence[Any] = _run(connection, statement, params).fetchall()
        return rows


def execute(connection: Connection, statement: str, params: Params = ()) -> int:
    with connection.wrap_database_errors:
        return int(_run(connection, statement, params).rowcount)


def _run(connection: Connection, statement: str, params: Params) -> Any:
    if not has_psycopg3(connection):
        opened = cursor(connection)
        opened.execute(statement, params)
        return opened
    if (last := vars(connection).get(_LAST)) is None:
        opened = cursor(connection)
        with _synced(connection):
            return opened.execute(statement, params, binary=True)  # Or bodies come as hex.
    if last.statement != statement:
        last.statement = statement
    # psycopg keeps its converters if a cursor is given the very same string again.
    return last.cursor.execute(last.statement, params, binary=True)


def in_transaction(connection: Connection) -> bool:
    """Whether Django would not commit a statement by itself."""
    if connection.connection is None:
        return not connection.settings_dict["AUTOCOMMIT"]
    return connection.in_atomic_block or not connection.autocommit


def is_idle(connection: Connection) -> bool:
    """Whether the server has no transaction open. An `atomic` block begins with its first query."""
    session = connection.connection
    if session is None:
        return True
    if compat.is_wrapped_by_test(connection):  # Its transaction must never commit.
        return False
    if connection.vendor == "mysql":
        return not (in_transaction(connection) or _HAS_BEGUN in vars(connection))
    if connection.vendor == "sqlite":
        return not session.in_transaction
    if _LAST not in vars(connection) and in_pipeline(connection):
        with connection.wrap_database_errors, _synced(connection):
            pass
    return bool(session.info.transaction_status in (_IDLE, _LOST))


def is_aborted(connection: Connection) -> bool:
    """Whether a failed statement has doomed the open transaction."""
    if connection.vendor != "postgresql" or connection.connection is None:
        return False
    return bool(connection.connection.info.transaction_status == _IN_ERROR)


def may_have_written(connection: Connection) -> bool:
    """Whether the open transaction may hold anything that a rollback would undo."""
    if is_idle(connection):
        return False
    if connection.vendor == "postgresql":
        return fetch(connection, "SELECT txid_current_if_assigned()")[0][0] is not None
    if is_mariadb(connection):
        return bool(fetch(connection, "SELECT @@in_transaction")[0][0])
    return True


def is_deadlock(error: Error) -> bool:
    cause = error.__cause__
    codes = (getattr(cause, "sqlstate", None), getattr(cause, "pgcode", None), *error.args[:1])
    return any(code in _DEADLOCK_CODES for code in codes)


class TransactionLost(Error):
    """A statement of ours has failed, and the caller's transaction has ended with it."""

    def __init__(self, error: Error) -> None:
        super().__init__(*error.args)
        self.error = error


@contextmanager
def savepoint(connection: Connection, *, release: bool = True) -> Iterator[None]:
    """Keep a failure inside the block from aborting the caller's transaction.

    Just before a COMMIT, `release=False` saves a round trip.
    """
    try:
        execute(connection, "SAVEPOINT safeguards")
        yield
    except Error as error:
        try:
            execute(connection, "ROLLBACK TO SAVEPOINT safeguards")
            execute(connection, "RELEASE SAVEPOINT safeguards")
        except Error:
            raise TransactionLost(error) from error
        raise
    if release:
        execute(connection, "RELEASE SAVEPOINT safeguards")


@contextmanager
def transaction(connection: Connection) -> Iterator[None]:
    """A transaction that Django does not see, or the rest of one that is open already.

    On PostgreSQL it is at READ COMMITTED. At SERIALIZABLE, our reads would make the commits of
    other sessions fail.
    """
    if not is_idle(connection):
        yield
        return
    if connection.vendor != "postgresql":
        execute(connection, "BEGIN")
    else:  # With autocommit off, psycopg sends the BEGIN.
        start = "SET TRANSACTION" if in_transaction(connection) else "BEGIN"
        execute(connection, f"{start} ISOLATION LEVEL READ COMMITTED")
    try:
        vars(connection)[_HAS_BEGUN] = True
        yield
        _end(connection, "COMMIT")
    except BaseException:
        with suppress(Error):
            _end(connection, "ROLLBACK")
        raise
    finally:
        vars(connection).pop(_HAS_BEGUN, None)


def _end(connection: Connection, statement: str) -> None:
    if in_transaction(connection):  # psycopg 2 must see the end of what it began.
        with connection.wrap_database_errors:
            getattr(connection.connection, statement.lower())()
    else:
        execute(connection, statement)


def batches(sized: Iterable[tuple[T, int]]) -> Iterator[list[T]]:
    """Split items, each given with its size in bytes, into batches of bounded count and size."""
    batch: list[T] = []
    total = 0
    for item, size in sized:
        if batch and (len(batch) == BATCH_ROWS or total + size > BATCH_BYTES):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def chunks(items: Iterable[T]) -> Iterator[list[T]]:
    """`batches`, for items of no size to speak of."""
    return batches((item, 0) for item in items)


def placeholders(count: int) -> str:
    return ", ".join(["%s"] * count)


def integers(values: Iterable[int]) -> str:
    return ", ".join([f"{value:d}" for value in values])


def id_among(connection: Connection, ids: Iterable[int], column: str = "id") -> str:
    if connection.vendor == "postgresql":  # One constant is parsed much faster than a thousand.
        return f"{column} = ANY('{{{integers(ids)}}}')"
    return f"{column} IN ({integers(ids)})"


def without_index(condition: str) -> str:
    """The planner takes a value for rare until its statistics have caught up with a burst."""
    return f"(({condition}) IS TRUE)"


def unless_present(connection: Connection) -> str:
    """The end of an INSERT that leaves a row with the same id as it is."""
    if connection.vendor == "mysql":
        return "ON DUPLICATE KEY UPDATE id = id"
    return "ON CONFLICT (id) DO NOTHING"


def without_waiting_for_disk(connection: Connection) -> str:
    """A condition that always holds. A crash of the database may then undo its statement."""
    if connection.vendor == "postgresql":
        return "set_config('synchronous_commit', 'off', true) = 'off'"
    return "TRUE"
