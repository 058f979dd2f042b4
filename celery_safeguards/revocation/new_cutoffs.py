"""Noticing the scopes that were revoked since the first pause, each once."""

from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from django.db.models import Min

from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import Pause, Revocation
from celery_safeguards.utils.timestamps import span

READ_EVERY = 2
#: Seconds by which the writing of a cutoff may precede its commit.
LATE_WITHIN = 60


class NewCutoffs:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database, self._namespace = database, namespace
        self._since: int | None = None
        self._seen: set[tuple[str, int]] = set()
        self._next_reading = -inf

    def for_each_batch(self, act: Callable[[Sequence[str]], None]) -> None:
        """If that raises, the next call has the same scopes again."""
        if monotonic() < self._next_reading:
            return
        now = self._database.clock()
        recent = self._database.run(self._read, now)
        for batch in sql.chunks({scope for scope, _ in recent - self._seen}):
            act(batch)
        self._since, self._seen, self._next_reading = now, recent, monotonic() + READ_EVERY

    def _read(self, connection: Connection, now: int) -> set[tuple[str, int]]:
        paused = Pause.objects.using(connection.alias).filter(namespace=self._namespace)
        since = self._since or paused.aggregate(first=Min("made_at"))["first"] or now
        found = Revocation.objects.using(connection.alias).filter(namespace=self._namespace)
        recent = found.filter(written_at__gt=since - span(LATE_WITHIN))
        return set(recent.values_list("scope", "written_at"))
