"""Noticing the scopes that were revoked since the first pause, each once."""

from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from django.db.models import Min, QuerySet

from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.revocations import FOREVER
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import Pause, Revocation
from celery_safeguards.utils.timestamps import span

READ_EVERY = 2
#: Seconds by which a cutoff may precede its commit.
LATE_WITHIN = 60


class NewCutoffs:
    def __init__(self, database: Database, namespace: str) -> None:
        self._database, self._namespace = database, namespace
        self._since: int | None = None
        self._recent: set[tuple[str, int]] = set()
        self._forever: set[str] = set()
        self._next_reading = -inf

    def for_each_batch(self, act: Callable[[Sequence[str]], None]) -> None:
        """If that raises, the next call has the same scopes again."""
        if monotonic() < self._next_reading:
            return
        now = self._database.clock()
        recent, forever = self._database.run(self._read, now)
        scopes = {scope for scope, _ in recent - self._recent} | (forever - self._forever)
        for batch in sql.chunks(scopes):
            act(batch)
        self._since, self._recent, self._forever = now, recent, forever
        self._next_reading = monotonic() + READ_EVERY

    def _read(self, connection: Connection, now: int) -> tuple[set[tuple[str, int]], set[str]]:
        paused = Pause.objects.using(connection.alias).filter(namespace=self._namespace)
        since = self._since or paused.aggregate(first=Min("made_at"))["first"] or now
        recent = self._cutoffs(connection).filter(
            cutoff__gt=since - span(LATE_WITHIN), cutoff__lt=FOREVER
        )
        lasting, forever = self._cutoffs(connection).filter(cutoff=FOREVER), self._forever
        if lasting.count() != len(forever):  # These have no time, and there may be many.
            forever = set(lasting.values_list("scope", flat=True))
        return set(recent.values_list("scope", "cutoff")), forever

    def _cutoffs(self, connection: Connection) -> QuerySet[Revocation]:
        return Revocation.objects.using(connection.alias).filter(namespace=self._namespace)
