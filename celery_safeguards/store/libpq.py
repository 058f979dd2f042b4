"""Short statements on psycopg 3, below its cursor, which costs more than PostgreSQL's own work."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import blake2b
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary

from psycopg import Connection, errors, generators, pq

PREPARE_AFTER = 5
#: Seconds. A plan made while a table was empty reads all of it, however much it has grown.
PLANS_LAST = 1

_BOOL, _BYTEA, _BIGINT, _TEXT = 16, 17, 20, 25
_LOADERS: dict[int, Callable[[bytes], Any]] = {_BOOL: b"t".__eq__, _BIGINT: int}
_BINARY = pq.Format.BINARY.value
_IDLE, _FATAL_ERROR = pq.TransactionStatus.IDLE, pq.ExecStatus.FATAL_ERROR


class _Session:
    """What is prepared on one connection. Planning a short statement takes longer than running."""

    def __init__(self) -> None:
        self.uses: Counter[bytes] = Counter()
        self.prepared: dict[bytes, bytes] = {}
        self.may_prepare = True
        self.expires = monotonic() + PLANS_LAST

    def name_of(self, connection: Connection[Any], query: bytes, types: list[int]) -> bytes | None:
        if monotonic() > self.expires:
            self._start_over(connection)
        if query not in self.prepared and self.may_prepare:
            self.uses[query] += 1
            if self.uses[query] > PREPARE_AFTER:
                self._prepare(connection, query, types)
        return self.prepared.get(query)

    def _start_over(self, connection: Connection[Any]) -> None:
        self.uses.clear()
        self.expires = monotonic() + PLANS_LAST
        while self.prepared:
            connection.pgconn.send_query(b"DEALLOCATE " + self.prepared.popitem()[1])
            _result(connection)

    def _prepare(self, connection: Connection[Any], query: bytes, types: list[int]) -> None:
        # A pooler such as PgBouncer makes up the process id, and has no session to prepare in.
        connection.pgconn.send_query(b"SELECT pg_backend_pid()")
        if int(_result(connection).get_value(0, 0) or 0) != connection.pgconn.backend_pid:
            return self.give_up()
        name = b"safeguards_" + blake2b(query, digest_size=8).hexdigest().encode()
        connection.pgconn.send_prepare(name, query, types)
        _result(connection)
        self.prepared[query] = name

    def give_up(self) -> None:
        self.may_prepare = False
        self.prepared.clear()


_sessions: WeakKeyDictionary[Connection[Any], _Session] = WeakKeyDictionary()


def is_usable(connection: Connection[Any]) -> bool:
    """Not if psycopg has yet to send a BEGIN, or is in the middle of a pipeline."""
    status = connection.pgconn.transaction_status
    return connection._pipeline is None and (connection.autocommit or status != _IDLE)


def fetch(
    connection: Connection[Any], statement: str, params: Sequence[int | str | bytes | None]
) -> list[tuple[Any, ...]]:
    values: list[bytes | None] = []
    types = []
    for param in params:
        if isinstance(param, str):
            values.append(param.encode())
            types.append(_TEXT)
        elif isinstance(param, bytes):
            values.append(param)
            types.append(_BYTEA)
        else:
            values.append(None if param is None else param.to_bytes(8, "big", signed=True))
            types.append(_BIGINT)
    with connection.lock:
        result = _execute(connection, _numbered(statement), values, types)
    if not result.ntuples:
        return []
    loaders = [_LOADERS.get(result.ftype(at), bytes.decode) for at in range(result.nfields)]
    return [
        tuple([load(result.get_value(row, at) or b"") for at, load in enumerate(loaders)])
        for row in range(result.ntuples)
    ]


@lru_cache(maxsize=256)
def _numbered(statement: str) -> bytes:
    return (statement % tuple(f"${n + 1}" for n in range(statement.count("%s")))).encode()


def _execute(
    connection: Connection[Any], query: bytes, values: list[bytes | None], types: list[int]
) -> pq.abc.PGresult:
    formats = [_BINARY] * len(values)
    # Never in a transaction: after someone's DISCARD ALL, the failure would abort it.
    if connection.pgconn.transaction_status == _IDLE:
        session = _sessions.get(connection) or _sessions.setdefault(connection, _Session())
        try:
            if name := session.name_of(connection, query, types):
                connection.pgconn.send_query_prepared(name, values, formats)
                return _result(connection)
        except (errors.InvalidSqlStatementName, errors.DuplicatePreparedStatement):
            session.give_up()
    connection.pgconn.send_query_params(query, values, types, formats)
    return _result(connection)


def _result(connection: Connection[Any]) -> pq.abc.PGresult:
    result: pq.abc.PGresult = connection.wait(generators.execute(connection.pgconn))[0]
    if result.status == _FATAL_ERROR:
        raise errors.error_from_result(result)
    return result
