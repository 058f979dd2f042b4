"""One row per revoked scope. Its cutoff only moves forward."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from typing import NamedTuple

from celery_safeguards.db import schema, sql
from celery_safeguards.db.schema import REVOCATIONS
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header
from celery_safeguards.utils.timestamps import to_datetime


class Cutoff(NamedTuple):
    instant: int
    covers_unstamped: bool

    def covers(self, stamp: int | None) -> bool:
        return bool(self.covers_unstamped) if stamp is None else stamp < self.instant

    def merged(self, other: "Cutoff") -> "Cutoff":
        covers_unstamped = self.covers_unstamped or other.covers_unstamped
        return Cutoff(max(self.instant, other.instant), covers_unstamped)


def reason_to_skip(header: Header, cutoffs: Mapping[str, Cutoff]) -> str | None:
    """A sentence with scope, stamp and cutoff, if one of the task's scopes has been revoked."""
    for scope in header.scopes or ():
        stamp = header.stamp_for(scope)
        if (cutoff := cutoffs.get(scope)) and cutoff.covers(stamp):
            created = "it has no stamp" if stamp is None else f"it was created at {_text(stamp)}"
            return f"{created}, and scope {scope!r} was revoked with cutoff {_text(cutoff.instant)}"
    return None


def _text(instant: int) -> str:
    return to_datetime(instant).isoformat(timespec="microseconds")


def _forward_only(greatest: str, new: str) -> str:
    return ", ".join(
        f"{column} = {greatest}({REVOCATIONS}.{column}, {new.format(column)})"
        for column in ("cutoff", "covers_unstamped")
    )


_ON_CONFLICT = {
    "postgresql": f"ON CONFLICT (id) DO UPDATE SET {_forward_only('GREATEST', 'excluded.{}')}",
    "sqlite": f"ON CONFLICT (id) DO UPDATE SET {_forward_only('MAX', 'excluded.{}')}",
    "mysql": f"ON DUPLICATE KEY UPDATE {_forward_only('GREATEST', 'VALUES({})')}",
}


def key(namespace: str, scope: str) -> str:
    text = f"{namespace}\0{scope}".encode(errors="surrogatepass")
    return blake2b(text, digest_size=16).hexdigest()


def advance(connection: Connection, cutoffs: Mapping[tuple[str, str], Cutoff]) -> None:
    """Record the cutoff of each (namespace, scope)."""
    # Always in the order of the keys: A, B against B, A would deadlock.
    rows = sorted((key(*name), *name, *cutoff) for name, cutoff in cutoffs.items())
    for batch in sql.batches((row, 0) for row in rows):
        sql.execute(
            connection,
            f"INSERT INTO {schema.table(connection, REVOCATIONS)} "
            f"(id, namespace, scope, cutoff, covers_unstamped) "
            f"VALUES {', '.join(['(%s, %s, %s, %s, %s)'] * len(batch))} "
            f"{_ON_CONFLICT[connection.vendor]}",
            [value for row in batch for value in row],
        )


def cutoffs(connection: Connection, namespace: str, scopes: Iterable[str]) -> dict[str, Cutoff]:
    """The cutoffs of those scopes that have one. Before `migrate`, none can."""
    by_key = {key(namespace, scope): scope for scope in scopes}
    if not by_key or not schema.is_ready(connection):
        return {}
    return {
        by_key[found]: Cutoff(instant, bool(covers_unstamped))
        for keys in sql.batches((scope_key, 0) for scope_key in by_key)
        for found, instant, covers_unstamped in sql.fetch(
            connection,
            f"SELECT id, cutoff, covers_unstamped FROM {schema.table(connection, REVOCATIONS)} "
            f"WHERE id IN ({sql.placeholders(len(keys))})",
            keys,
        )
    }


def prune(connection: Connection, keys: Sequence[str], until: int) -> int:
    """Leaves a scope that has been revoked again meanwhile."""
    return sql.execute(
        connection,
        f"DELETE FROM {schema.table(connection, REVOCATIONS)} "
        f"WHERE id IN ({sql.placeholders(len(keys))}) AND cutoff <= %s",
        [*keys, until],
    )
