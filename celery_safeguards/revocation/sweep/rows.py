"""Sweeping one database's waiting, held, parked and paused rows."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from django.db.models import QuerySet

from celery_safeguards import lifecycle
from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import FORMAT, READ_COLUMNS, Row, State, random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import StoredMessage
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation.sweep.messages import Finalizer, Matcher, RevokedMessage

PAGE = 5000
UNSENT = (State.WAITING, State.HELD, State.PARKED, State.PAUSED)


def sweep_rows(database: Database, matcher: Matcher, finalizer: Finalizer) -> None:
    """Rows are read before they are leased, since a lease overwrites a row's due time."""
    environment, after = Environment(matcher.app), -1
    origins = environment.own_origins(database)
    while page := database.run(_page, environment.namespace, origins, after):
        after = page[-1][0]
        candidates = [
            (row, size) for row, size, task, header in page if matcher.may_match_row(task, header)
        ]
        for ids in sql.batches(candidates):
            if revoked := _revoked_among(database.run(_read, ids), matcher):
                _lease_and_end(database, [row.id for row, _ in revoked], matcher, finalizer)


def _lease_and_end(
    database: Database, ids: Sequence[int], matcher: Matcher, finalizer: Finalizer
) -> None:
    """If this process dies, a relay sends the rows that it leased, for workers to skip."""
    owner = random_id()
    leased = database.run(lifecycle.lease, ids, owner)
    revoked = _revoked_among(leased, matcher)
    if changed := {row.id for row in leased} - {row.id for row, _ in revoked}:
        database.run(lifecycle.release, list(changed), owner)
    finalizer.end_rows(database, owner, revoked)


def _revoked_among(rows: Iterable[Row], matcher: Matcher) -> list[tuple[Row, RevokedMessage]]:
    found = []
    for row in rows:
        with suppress(Exception):  # The relay reports a row that cannot be read.
            if row.state in UNSENT and (revoked := matcher.match(row.message, row.id)):
                found.append((row, revoked))
    return found


def _page(
    connection: Connection, namespace: str, origins: list[str], after: int
) -> list[tuple[int, int, str, str]]:
    rows = _readable(connection).filter(
        state__in=UNSENT, namespace=namespace, origin__in=origins, id__gt=after
    )
    return list(rows.values_list("id", "size", "task", "marks")[:PAGE])


def _read(connection: Connection, ids: Sequence[int]) -> list[Row]:
    rows = _readable(connection).filter(id__in=ids)
    return list(map(Row.load, rows.values_list(*READ_COLUMNS)))


def _readable(connection: Connection) -> QuerySet[StoredMessage]:
    return StoredMessage.objects.using(connection.alias).filter(format__lte=FORMAT).order_by("id")
