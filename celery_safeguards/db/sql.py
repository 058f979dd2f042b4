"""Running statements on PostgreSQL, MySQL and SQLite, and reading their clocks."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from threading import Lock
from time import time_ns
from types import ModuleType
from typing import Any, TypeAlias

from django.db.backends.base.base import BaseDatabaseWrapper

from celery_safeguards.utils.timestamps import SECOND

Connection: TypeAlias = BaseDatabaseWrapper

# The time of the statement, not of its transaction, whatever the session's time zone.
# Functions are parsed faster than an operator and a cast.
POSTGRESQL_NOW = "int8(float8mul(date_part('epoch', statement_timestamp()), '1e6'))"
_CLOCKS = {
    "postgresql": POSTGRESQL_NOW,
    "mysql": "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))",
}
VENDORS = frozenset({*_CLOCKS, "sqlite"})
_PQTRANS_INERROR = 3
_BINARY = 1


class _HostClock:
    """SQLite's own clock counts milliseconds, and ties. Its host is this one."""

    def __init__(self) -> None:
        self._last = 0
        self._lock = Lock()

    def read(self) -> int:
        with self._lock:
            now = time_ns() // 1000
            self._last = self._last + 1 if 0 <= self._last - now < SECOND else now
            return self._last


_host_clock = _HostClock()
if hasattr(os, "register_at_fork"):  # Another thread may be holding its lock.
    os.register_at_fork(after_in_child=lambda: setattr(_host_clock, "_lock", Lock()))


def now(connection: Connection) -> str:
    """An SQL expression for the current instant."""
    return _CLOCKS.get(connection.vendor) or str(_host_clock.read())


def clock(connection: Connection) -> int:
    if connection.vendor == "sqlite":
        return _host_clock.read()
    return int(fetch_short(connection, f"SELECT {now(connection)}")[0][0])


def is_aborted(connection: Connection) -> bool:
    """Whether a failed statement has doomed the open transaction."""
    if connection.vendor != "postgresql" or connection.connection is None:
        return False
    return bool(connection.connection.info.transaction_status == _PQTRANS_INERROR)


def may_have_written(connection: Connection) -> bool:
    """Whether the open transaction may hold anything that a rollback would undo."""
    if connection.connection is None:
        return False
    if connection.vendor == "sqlite":
        return bool(connection.connection.in_transaction)
    if connection.vendor == "postgresql":
        return fetch(connection, "SELECT txid_current_if_assigned()")[0][0] is not None
    if getattr(connection, "mysql_is_mariadb", False):
        return bool(fetch(connection, "SELECT @@in_transaction")[0][0])
    return True


def has_psycopg3(connection: Connection) -> bool:
    return bool(connection.Database.__name__ == "psycopg")  # type: ignore[attr-defined]


def cursor(connection: Connection) -> Any:
    # The driver's cursor: Django's would show task arguments to DEBUG logging and to tracers.
    connection.close_if_health_check_failed()
    connection.ensure_connection()
    if has_psycopg3(connection):
        return connection.Database.Cursor(connection.connection)  # type: ignore[attr-defined]
    return connection.create_cursor()


def fetch(connection: Connection, statement: str, params: Sequence[Any] = ()) -> Sequence[Any]:
    with connection.wrap_database_errors:
        opened = cursor(connection)
        if has_psycopg3(connection):
            opened.format = _BINARY  # Bodies would come as hex.
        opened.execute(statement, params)
        return opened.fetchall()  # type: ignore[no-any-return]


def fetch_short(
    connection: Connection,
    statement: str,
    params: Sequence[int | str | bytes | None] = (),
    by_cursor: Callable[[Connection, str, Sequence[Any]], Any] = fetch,
) -> Any:
    """`fetch` for what runs once for each task, and gives only bigints, booleans and text."""
    connection.close_if_health_check_failed()
    if not can_go_below_cursor(connection):
        return by_cursor(connection, statement, params)
    with connection.wrap_database_errors:
        return _libpq().fetch(connection.connection, statement, params)


def can_go_below_cursor(connection: Connection) -> bool:
    """Whether libpq, and with it COPY, can be used now."""
    driver = connection.connection
    return driver is not None and has_psycopg3(connection) and _libpq().is_usable(driver)


def can_join_commit(connection: Connection) -> bool:
    """Whether `fetch_at_commit` can be used. A test helper's `_commit` never reaches the driver."""
    return (
        can_go_below_cursor(connection)
        and _libpq().HAS_PIPELINES
        and not connection.connection.autocommit
        and "_commit" not in vars(connection)
        and "commit" not in vars(connection.connection)
    )


@contextmanager
def fetch_at_commit(
    connection: Connection, statement: str, params: Sequence[Any]
) -> Iterator[list[Any]]:
    """Around Django's `commit`: send a statement with the COMMIT, which saves a round trip.

    It is the driver's `commit` that is replaced, so that all wrappers of Django's still run.
    """
    driver = connection.connection
    rows: list[Any] = []
    vars(driver)["commit"] = lambda: rows.extend(
        _libpq().fetch_and_commit(driver, statement, params)
    )
    try:
        yield rows
    finally:
        del vars(driver)["commit"]


@cache
def _libpq() -> ModuleType:
    return import_module("celery_safeguards.db.libpq")


def execute(connection: Connection, statement: str, params: Sequence[Any] = ()) -> int:
    with connection.wrap_database_errors:
        opened = cursor(connection)
        opened.execute(statement, params)
        # In the caller's psycopg pipeline it would be left pending, and fail the next `atomic`.
        if pipeline := getattr(connection.connection, "_pipeline", None):
            pipeline.sync()
        return int(opened.rowcount)


def placeholders(count: int) -> str:
    return ", ".join(["%s"] * count)


def integers(values: Iterable[int]) -> str:
    return ", ".join([f"{value:d}" for value in values])


def id_among(connection: Connection, ids: Iterable[int]) -> str:
    if connection.vendor == "postgresql":  # One constant is parsed much faster than a thousand.
        return f"id = ANY('{{{integers(ids)}}}')"
    return f"id IN ({integers(ids)})"


def unless_present(connection: Connection) -> str:
    """The end of an INSERT that leaves a row with the same id as it is."""
    if connection.vendor == "mysql":
        return "ON DUPLICATE KEY UPDATE id = id"
    return "ON CONFLICT (id) DO NOTHING"
