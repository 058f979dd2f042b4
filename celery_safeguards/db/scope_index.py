"""Which rows are in which scope. The header says so too, but no index can search that."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b

from celery_safeguards.db import schema, sql
from celery_safeguards.db.sql import Connection


def key(namespace: str, scope: str) -> int:
    """A number, since MySQL's collations take "aB" for "ab"."""
    text = f"{namespace}\0{scope}".encode(errors="surrogatepass")
    return int.from_bytes(blake2b(text, digest_size=8).digest(), "big") >> 2


def entries(namespace: str, scopes_by_row: Mapping[int, Iterable[str]]) -> list[tuple[int, ...]]:
    """Each has the same id whoever writes it, and they come in the same order."""
    keys = {scope: key(namespace, scope) for scope in set().union(*scopes_by_row.values())}
    return sorted(
        (keys[scope] ^ row_id, keys[scope], row_id)
        for row_id, scopes in scopes_by_row.items()
        for scope in scopes
    )


def insertion(connection: Connection, values: str) -> str:
    return (
        f"INSERT INTO {qualified_name(connection)} (id, scope_key, row_id) "
        f"VALUES {values} {sql.unless_present(connection)}"
    )


def add(connection: Connection, namespace: str, scopes_by_row: Mapping[int, Iterable[str]]) -> None:
    for batch in sql.chunks(entries(namespace, scopes_by_row)):
        values = ", ".join([f"({sql.integers(entry)})" for entry in batch])
        sql.execute(connection, insertion(connection, values))


def remove(connection: Connection, ids: Iterable[int]) -> None:
    among = sql.id_among(connection, ids, "row_id")
    sql.execute(connection, f"DELETE FROM {qualified_name(connection)} WHERE {among}")


def keys_of(connection: Connection, ids: Sequence[int]) -> Sequence[tuple[int, int]]:
    """Each of these rows with each of its scopes."""
    among = sql.id_among(connection, ids, "row_id")
    return sql.fetch(
        connection, f"SELECT row_id, scope_key FROM {qualified_name(connection)} WHERE {among}"
    )


def qualified_name(connection: Connection) -> str:
    return schema.table(connection, schema.SCOPE_INDEX)
