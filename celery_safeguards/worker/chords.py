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
from celery_safeguards.utils.protocols import App

#: Those in which a task may stay for days.
STATES = (State.HELD, State.PARKED, State.PAUSED)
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
        for ids in sql.batches(self._database.run(_in_workflows, conf.namespace(self._app))):
            for row in self._database.run(_read, ids):
                with suppress(Exception):  # The relay reports a row that cannot be read.
                    request = row.message.request(self._app, data_only=True)
                    later = canvas.following({"chain": request.chain, "chord": request.chord})
                    groups = [
                        request.get("group"),
                        *(canvas.options_of(s).get("group_id") for s in later),
                    ]
                    yield from map(str, filter(None, groups))


def _in_workflows(connection: Connection, namespace: str) -> list[tuple[int, int]]:
    waiting = StoredMessage.objects.using(connection.alias).filter(
        Q(envelope__contains='"group":"') | Q(marks__contains='"routes"'),
        state__in=STATES,
        namespace=namespace,
        format__lte=FORMAT,
    )
    return list(waiting.values_list("id", "size"))


def _read(connection: Connection, ids: list[int]) -> list[Row]:
    found = StoredMessage.objects.using(connection.alias).filter(id__in=ids)
    return list(map(Row.load, found.values_list(*READ_COLUMNS)))
