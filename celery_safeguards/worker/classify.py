"""What becomes of a message that a worker cannot run: parked, held, paused, failed or skipped."""

from collections.abc import Callable, Mapping, Sequence

from kombu.exceptions import DecodeError

from celery_safeguards.db import connections, pauses, revocations, rows
from celery_safeguards.db.capabilities import Capabilities, WorkerRegistry
from celery_safeguards.db.revocations import Cutoff, reason_to_skip
from celery_safeguards.db.rows import Row
from celery_safeguards.lifecycle import Skipped
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils.text import describe
from celery_safeguards.worker import patience
from celery_safeguards.worker.backlog import FarOff, KeptMessage


class Classifier:
    """For one thread."""

    def __init__(
        self, environment: Environment, own_capabilities: Callable[[], Capabilities]
    ) -> None:
        self._environment, self._namespace = environment, environment.namespace
        self._database = connections.Database(background=True)
        self._own_capabilities = own_capabilities
        self._workers = WorkerRegistry()
        self._now = 0

    def refresh(self) -> None:
        """Read the clock and the live workers. If the database hangs, it does so here."""
        self._now = self._database.run(rows.clock_once_unlocked)
        self._database.run(self._workers.refresh, self._environment.live_workers(self._database))

    def classify(self, batch: Sequence[KeptMessage]) -> list[Row | Skipped]:
        """For each message, its parked or failed row, or why to skip it. Call `refresh` first."""
        scopes = {scope for kept in batch for scope in kept.message.header.scopes or ()}
        cutoffs = self._database.run(revocations.cutoffs, self._namespace, scopes)
        paused = set(self._database.run(pauses.paused, self._namespace, scopes))
        own = self._own_capabilities()
        return [_skip(kept, cutoffs) or self._row(kept, own, paused) for kept in batch]

    def _row(self, kept: KeptMessage, own: Capabilities, paused: set[str]) -> Row:
        message = kept.message
        if isinstance(kept.problem, FarOff):
            return patience.held_row(message, self._now)
        if waits_for := paused.intersection(message.header.scopes or ()):
            return patience.paused_row(message, min(waits_for))
        call = (message.task, message.queue, message.header.call_signature)
        is_runnable = self._workers.can_run(*call, message.header.misses)
        if isinstance(kept.problem, TypeError):
            reason = f"its arguments do not fit ({describe(kept.problem)})"
            # If the call seems to fit this very worker, that it seems to fit others means nothing.
            is_runnable = is_runnable and not own.can_run(*call)
        elif isinstance(kept.problem, DecodeError):
            reason = str(kept.problem)
        else:
            reason = "its name is not registered"
        return patience.next_row(message, reason, self._now, is_runnable)


def _skip(kept: KeptMessage, cutoffs: Mapping[str, Cutoff]) -> Skipped | None:
    if kept.message.has_expired():
        return Skipped("expired", "it expired before a worker could run it")
    reason = reason_to_skip(kept.message.header, cutoffs)
    return Skipped("revoked", reason) if reason else None
