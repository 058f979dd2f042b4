"""Short statements on psycopg 3, below its cursor, which costs more than PostgreSQL's own work."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from hashlib import blake2b
from time import monotonic
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from psycopg import Connection, Pipeline, errors, generators, pq
from psycopg.abc import PQGen

Params: TypeAlias = Sequence[int | str | bytes | None]

HAS_PIPELINES = Pipeline.is_supported()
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


def fetch(connection: Connection[Any], statement: str, params: Params) -> list[tuple[Any, ...]]:
    with connection.lock:
        return _rows(_execute(connection, _numbered(statement), *_encoded(params)))


def fetch_and_commit(
    connection: Connection[Any], statement: str, params: Params
) -> list[tuple[Any, ...]]:
    """In one round trip. If the statement fails, the server skips the COMMIT."""
    pgconn, (values, types) = connection.pgconn, _encoded(params)
    with connection.lock:
        pgconn.enter_pipeline_mode()
        try:
            pgconn.send_query_params(_numbered(statement), values, types, [_BINARY] * len(values))
            pgconn.send_query_params(b"COMMIT", None)
            pgconn.pipeline_sync()
            results = connection.wait(_three_results(pgconn))
            pgconn.exit_pipeline_mode()
        except BaseException:
            pgconn.finish()  # With answers outstanding, it is of no further use.
            raise
    _checked(results[1])
    return _rows(_checked(results[0]))


def _three_results(pgconn: pq.abc.PGconn) -> PQGen[list[pq.abc.PGresult]]:
    results: list[pq.abc.PGresult] = yield from generators.execute(pgconn)
    for _ in range(2):
        results += yield from generators.fetch_many(pgconn)
    return results


def _encoded(params: Params) -> tuple[list[bytes | None], list[int]]:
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
    return values, types


def _rows(result: pq.abc.PGresult) -> list[tuple[Any, ...]]:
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
    return _checked(connection.wait(generators.execute(connection.pgconn))[0])


def _checked(result: pq.abc.PGresult) -> pq.abc.PGresult:
    if result.status == _FATAL_ERROR:
        raise errors.error_from_result(result)
    return result
