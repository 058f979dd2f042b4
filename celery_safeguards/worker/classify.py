"""What becomes of each message that a worker could not run: parked, failed or skipped."""

from collections.abc import Callable, Mapping, Sequence

from celery import Celery

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import connections, revocations, schema
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.db.rows import Row
from celery_safeguards.db.sql import Connection
from celery_safeguards.revocation import cutoffs
from celery_safeguards.utils.text import describe
from celery_safeguards.worker import patience
from celery_safeguards.worker.arrival import Arrival, Skip
from celery_safeguards.worker.capabilities import Capabilities, WorkerRegistry


class Verdicts:
    """For one thread."""

    def __init__(self, app: Celery, own_capabilities: Callable[[], Capabilities]) -> None:
        self._namespace = conf.namespace(app)
        self._database = connections.Database(background=True)
        self._own_capabilities, self._roster = own_capabilities, WorkerRegistry(self._namespace)
        self._now = 0

    def prepare(self) -> None:
        """Call before `judge`. If the database is down or hangs, it does so here."""
        self._database.run(self._look_around)

    def _look_around(self, connection: Connection) -> None:
        schema.require(connection)
        self._now = lifecycle.clock_once_unlocked(connection)
        self._roster.refresh(connection)

    def judge(self, arrivals: Sequence[Arrival]) -> list[Row | Skip]:
        scopes = {scope for arrival in arrivals for scope in arrival.message.header.scopes or ()}
        revoked = self._database.run(revocations.cutoffs, self._namespace, scopes)
        own = self._own_capabilities()
        return [self._verdict(arrival, revoked, own) for arrival in arrivals]

    def _verdict(
        self, arrival: Arrival, revoked: Mapping[str, Cutoff], own: Capabilities
    ) -> Row | Skip:
        message = arrival.message
        if message.has_expired():
            return Skip("expired", "it expired before a worker could run it")
        if reason := cutoffs.reason_to_skip(message.header, revoked):
            return Skip("revoked", reason)
        kind = (message.task, message.queue, message.header.shape)
        is_runnable = self._roster.can_run(*kind)
        if isinstance(arrival.problem, TypeError):
            reason = f"its arguments do not fit ({describe(arrival.problem)})"
            # If its shape seems to fit this very worker, the shape tells nothing about the others.
            is_runnable = is_runnable and not own.can_run(*kind)
        else:
            reason = "its name is not registered"
        return patience.next_row(message, reason, self._now, is_runnable)

    def store(self, rows: Sequence[Row], before_commit: Callable[[], None]) -> None:
        if rows:
            self._database.run(lifecycle.keep, self._namespace, rows, before_commit)
