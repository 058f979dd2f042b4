"""Keeping a chord's finished parts for as long as one of its members waits in one database.

They expire with `result_expires`. The chord's body would then never run, without a word.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

from django.db.models import Q

from celery_safeguards import backends, canvas, conf
from celery_safeguards.db import schema, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import FORMAT, READ_COLUMNS, Row, State
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import StoredMessage
from celery_safeguards.utils.protocols import App, Request

# Any other failed task has answered its chord.
_MAY_STAY_FOR_DAYS = Q(state__in=(State.HELD, State.PARKED, State.PAUSED, State.FAILED)) & ~Q(
    state=State.FAILED, in_doubt=False
)
#: Seconds between two renewals, at most, and between two looks at whose turn it is.
RENEW_EVERY, LOOK_EVERY = 3600, 5


class Chords:
    def __init__(self, app: App, alias: str, is_first: Callable[[], bool]) -> None:
        self._app, self._is_first = app, is_first
        self._database = Database(alias, background=True)

    def step(self) -> float | None:
        if (renew := backends.chord_renewer(self._app)) is None:
            return None
        pause = min(float(self._app.backend.expires or 0) / 4, RENEW_EVERY)
        if not (self._is_first() and self._database.run(schema.is_ready)):
            return min(pause, LOOK_EVERY)
        renew(set(self._groups()))
        return pause

    def _groups(self) -> Iterator[str]:
        for _, request in in_workflows(self._app, self._database, _MAY_STAY_FOR_DAYS):
            with suppress(Exception):  # Its workflow may be malformed.
                later = canvas.following({"chain": request.chain, "chord": request.chord})
                groups = [
                    request.get("group"),
                    *(canvas.options_of(s).get("group_id") for s in later),
                ]
                yield from map(str, filter(None, groups))


def in_workflows(app: App, database: Database, condition: Q) -> Iterator[tuple[Row, Request]]:
    """Those of these rows that may be part of a chord."""
    for ids in sql.batches(database.run(_in_workflows, conf.namespace(app), condition)):
        for row in database.run(_read, ids):
            yield row, row.message.request(app, data_only=True)


def _in_workflows(connection: Connection, namespace: str, condition: Q) -> list[tuple[int, int]]:
    waiting = StoredMessage.objects.using(connection.alias).filter(
        condition,
        Q(envelope__contains='"group":"') | Q(marks__contains='"routes"'),
        namespace=namespace,
        format__lte=FORMAT,
    )
    return list(waiting.values_list("id", "size"))


def _read(connection: Connection, ids: list[int]) -> list[Row]:
    found = StoredMessage.objects.using(connection.alias).filter(id__in=ids)
    return list(map(Row.load, found.values_list(*READ_COLUMNS)))
