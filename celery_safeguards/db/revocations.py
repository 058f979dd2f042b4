"""One row per revoked scope. Its cutoff only moves forward."""

from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from secrets import token_hex
from typing import NamedTuple

from celery_safeguards.db import schema, sql
from celery_safeguards.db.schema import REVOCATIONS
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header
from celery_safeguards.utils.timestamps import END_OF_TIME, span, to_datetime

#: Seconds by which a cutoff must be ahead of the clock to show that the clock was set back.
AHEAD_BY = 1
#: The cutoff of `forever=True`. Release 0.1 honours it too.
FOREVER = END_OF_TIME
# An extra row of a scope has an id that begins with this many digits of the scope's key.
_SHARED_DIGITS = 20
_EXTENT = ("cutoff", "covers_unstamped")


class Cutoff(NamedTuple):
    instant: int
    covers_unstamped: bool
    #: The time now, if the clock has been set back to before the cutoff. A task with a stamp up to
    #: then may have been created after the revocation.
    clock: int | None = None

    def covers(self, stamp: int | None) -> bool:
        if self.instant == FOREVER:
            return True
        if stamp is None:
            return bool(self.covers_unstamped)
        return stamp < self.instant and (self.clock is None or stamp > self.clock)

    def merged(self, other: "Cutoff") -> "Cutoff":
        later = max(self, other, key=lambda each: (each.clock is None, each.instant))
        return later._replace(covers_unstamped=self.covers_unstamped or other.covers_unstamped)


def covered(connection: Connection, namespace: str, headers: dict[int, Header]) -> dict[int, str]:
    """Of these rows, those that a cutoff covers, each with the reason."""
    scopes = {scope for header in headers.values() for scope in header.scopes or ()}
    found = cutoffs(connection, namespace, scopes)
    reasons = {row_id: reason_to_skip(header, found) for row_id, header in headers.items()}
    return {row_id: reason for row_id, reason in reasons.items() if reason}


def reason_to_skip(header: Header, cutoffs: Mapping[str, Cutoff]) -> str | None:
    """A sentence with scope, stamp and cutoff, if one of the task's scopes has been revoked."""
    for scope in header.scopes or ():
        stamp = header.stamp_for(scope)
        if (cutoff := cutoffs.get(scope)) and cutoff.covers(stamp):
            if cutoff.instant == FOREVER:
                return f"scope {scope!r} was revoked forever"
            created = "it has no stamp" if stamp is None else f"it was created at {_text(stamp)}"
            return f"{created}, and scope {scope!r} was revoked with cutoff {_text(cutoff.instant)}"
    return None


def _text(instant: int) -> str:
    return to_datetime(instant).isoformat(timespec="microseconds")


# How an upsert begins, its function for the greater value, and how it names a new one.
_UPSERTS = {
    "postgresql": ("ON CONFLICT (id) DO UPDATE SET", "GREATEST", "excluded.{}"),
    "sqlite": ("ON CONFLICT (id) DO UPDATE SET", "MAX", "excluded.{}"),
    "mysql": ("ON DUPLICATE KEY UPDATE", "GREATEST", "VALUES({})"),
}


def _forward_only(connection: Connection, is_dated: bool) -> str:
    start, greatest, new = _UPSERTS[connection.vendor]
    both = {name: (f"{REVOCATIONS}.{name}", new.format(name)) for name in _EXTENT}
    changes = [f"{name} = {greatest}({old}, {given})" for name, (old, given) in both.items()]
    if is_dated:  # First, since MySQL assigns in order.
        covers_more = " OR ".join(f"{given} > {old}" for old, given in both.values())
        now, former = new.format("written_at"), f"{REVOCATIONS}.written_at"
        changes.insert(0, f"written_at = CASE WHEN {covers_more} THEN {now} ELSE {former} END")
    return f"{start} {', '.join(changes)}"


def key(namespace: str, scope: str) -> str:
    text = f"{namespace}\0{scope}".encode(errors="surrogatepass")
    return blake2b(text, digest_size=16).hexdigest()


def advance(connection: Connection, cutoffs: Mapping[tuple[str, str], Cutoff]) -> None:
    """Record the cutoff of each (namespace, scope)."""
    _upsert(connection, {key(*name): (name, cutoff) for name, cutoff in cutoffs.items()})


def add_extra(connection: Connection, cutoffs: Mapping[tuple[str, str], Cutoff]) -> list[str]:
    """Record them in new rows, whose ids are returned.

    Under PostgreSQL's REPEATABLE READ, a row that someone else has changed cannot be written.
    """
    rows = {
        key(*name)[:_SHARED_DIGITS] + token_hex(6): (name, cutoff)
        for name, cutoff in cutoffs.items()
    }
    _upsert(connection, rows)
    return list(rows)


def _upsert(connection: Connection, by_id: Mapping[str, tuple[tuple[str, str], Cutoff]]) -> None:
    # Always in the order of the keys: A, B against B, A would deadlock.
    rows = sorted((row_id, *name, *cutoff[:2]) for row_id, (name, cutoff) in by_id.items())
    is_dated = schema.is_ready(connection)  # A revocation works before `migrate` too.
    columns = "id, namespace, scope, cutoff, covers_unstamped" + ", written_at" * is_dated
    values = "%s, %s, %s, %s, %s" + f", {sql.now(connection)}" * is_dated
    for batch in sql.chunks(rows):
        sql.execute(
            connection,
            f"INSERT INTO {schema.table(connection, REVOCATIONS)} ({columns}) "
            f"VALUES {', '.join([f'({values})'] * len(batch))} "
            f"{_forward_only(connection, is_dated)}",
            [value for row in batch for value in row],
        )


def written_at(connection: Connection, namespace: str, scope: str) -> int:
    """When the scope's cutoff last came to cover more, or 0."""
    statement = f"SELECT MAX(written_at) FROM {schema.table(connection, REVOCATIONS)} WHERE id = %s"
    return int(sql.fetch(connection, statement, [key(namespace, scope)])[0][0] or 0)


def cutoffs(connection: Connection, namespace: str, scopes: Iterable[str]) -> dict[str, Cutoff]:
    """The cutoffs of those scopes that have one. Before `migrate`, none can."""
    by_key = {key(namespace, scope): scope for scope in scopes}
    if not by_key or schema.find(connection) is None:
        return {}
    by_digits = {scope_key[:_SHARED_DIGITS]: scope for scope_key, scope in by_key.items()}
    found: dict[str, Cutoff] = {}
    for keys in sql.chunks(by_key):
        for row_id, instant, covers_unstamped, now in _rows(connection, keys):
            # Read the clock again: the statement may have waited, since then, for a lock.
            is_ahead = _is_ahead(instant, now) and _is_ahead(instant, now := sql.clock(connection))
            cutoff = Cutoff(instant, bool(covers_unstamped), now if is_ahead else None)
            scope = by_digits[row_id[:_SHARED_DIGITS]]
            found[scope] = cutoff.merged(found[scope]) if scope in found else cutoff
    return found


def any_revoked(
    connection: Connection, namespace: str, scopes: Sequence[str]
) -> tuple[str, list[str]]:
    """An SQL expression, and its parameters: whether one of these scopes has a cutoff."""
    condition, params = _with_keys(connection, [key(namespace, scope) for scope in scopes])
    return f"EXISTS (SELECT FROM {schema.table(connection, REVOCATIONS)} WHERE {condition})", params


def _with_keys(connection: Connection, keys: list[str]) -> tuple[str, list[str]]:
    if connection.vendor != "postgresql":
        return f"id IN ({sql.placeholders(len(keys))})", keys
    # With any extra rows.
    bounds = [each[:_SHARED_DIGITS].ljust(len(each), end) for each in keys for end in "0f"]
    return " OR ".join(["id BETWEEN %s AND %s"] * len(keys)), bounds


def _rows(connection: Connection, keys: list[str]) -> Sequence[tuple[str, int, bool, int]]:
    condition, params = _with_keys(connection, keys)
    columns = f"id, cutoff, covers_unstamped, {sql.now(connection)}"
    statement = f"SELECT {columns} FROM {schema.table(connection, REVOCATIONS)} WHERE {condition}"
    return sql.fetch(connection, statement, params)


def _is_ahead(instant: int, now: int) -> bool:
    return FOREVER > instant > now + span(AHEAD_BY)


def ahead_of_clock(connection: Connection, namespace: str) -> list[tuple[str, int]]:
    """The scopes, with their cutoffs, that were revoked before the clock was set back."""
    found = sql.fetch(
        connection,
        f"SELECT scope, cutoff FROM {schema.table(connection, REVOCATIONS)} "
        f"WHERE namespace = %s AND cutoff > %s AND cutoff < {FOREVER}",
        [namespace, sql.clock(connection)],
    )
    now = sql.clock(connection) if found else 0
    return [(scope, instant) for scope, instant in found if _is_ahead(instant, now)]


def set_back(connection: Connection, namespace: str, scope: str, ahead: int, instant: int) -> None:
    """In place of a cutoff that is ahead of the clock."""
    statement = f"UPDATE {schema.table(connection, REVOCATIONS)} SET cutoff = %s WHERE id = %s"
    sql.execute(connection, f"{statement} AND cutoff = %s", [instant, key(namespace, scope), ahead])


def remove(connection: Connection, namespace: str, scope: str) -> bool:
    """False if the scope had no cutoff."""
    condition, params = _with_keys(connection, [key(namespace, scope)])
    statement = f"DELETE FROM {schema.table(connection, REVOCATIONS)} WHERE {condition}"
    return bool(sql.execute(connection, statement, params))


def prune(connection: Connection, keys: Sequence[str], until: int) -> int:
    """Leaves a scope that has been revoked again meanwhile."""
    return sql.execute(
        connection,
        f"DELETE FROM {schema.table(connection, REVOCATIONS)} "
        f"WHERE id IN ({sql.placeholders(len(keys))}) AND cutoff <= %s",
        [*keys, until],
    )
