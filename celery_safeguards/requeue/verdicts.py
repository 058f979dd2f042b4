"""What becomes of each message that a worker could not run: parked, failed or skipped."""

from collections.abc import Sequence
from typing import Any

from celery.exceptions import NotRegistered
from celery.signals import task_unknown

from celery_safeguards import conf, endings, signals
from celery_safeguards.message import accepted_content
from celery_safeguards.requeue import patience
from celery_safeguards.requeue.abilities import Roster
from celery_safeguards.requeue.intake import Arrival, Retired
from celery_safeguards.revocation import cutoffs
from celery_safeguards.store import connections, messages, revocations, schema
from celery_safeguards.store.rows import Row, State
from celery_safeguards.store.sql import Connection
from celery_safeguards.text import describe


class Verdicts:
    def __init__(self, consumer: Any) -> None:
        self._consumer, self._app = consumer, consumer.app
        self._namespace = conf.namespace(consumer.app)
        self._accept = accepted_content(consumer.app, pickle=True)
        self._database = connections.pool()
        self._roster = Roster(self._namespace)
        self._now = 0

    def prepare(self) -> None:
        """Call before `carry_out`. If the database is down or hangs, it does so here."""
        self._database.run(self._look_around)

    def _look_around(self, connection: Connection) -> None:
        schema.require(connection)
        self._roster.refresh(connection)
        self._now = messages.clock_once_unlocked(connection)

    def carry_out(self, arrivals: Sequence[Arrival]) -> None:
        """If this raises, nothing has been ended or announced. Otherwise all may be acked."""
        scopes = {scope for arrival in arrivals for scope in arrival.message.marks.scopes or ()}
        revoked = self._database.run(revocations.cutoffs, self._namespace, scopes)
        kept, skipped = [], []
        for arrival in arrivals:
            message = arrival.message
            if isinstance(arrival.problem, Retired):
                skipped.append((message, "retired", "its name is listed in RETIRED"))
            elif message.has_expired():
                skipped.append((message, "expired", "it expired before a worker could run it"))
            elif reason := cutoffs.reason_to_skip(message.marks, revoked):
                skipped.append((message, "revoked", reason))
            else:
                kept.append((arrival, self._row(arrival)))
        if kept:
            self._database.run(messages.park, self._namespace, [row for _, row in kept])
        for message, cause, reason in skipped:
            endings.skip(self._app, message.request(self._accept), cause, reason)
        for arrival, row in kept:
            if row.state == State.FAILED:
                self._give_up(arrival, row)
            else:
                signals.parked.emit(
                    row.message.task,
                    task_id=row.message.task_id,
                    queue=row.message.queue,
                    reason=row.reason,
                    requeues=arrival.message.marks.requeues or 0,
                )

    def _row(self, arrival: Arrival) -> Row:
        message = arrival.message
        if isinstance(arrival.problem, NotRegistered):
            reason, is_by_name = "its name is not registered", True
        else:
            reason, is_by_name = f"its arguments do not fit ({describe(arrival.problem)})", False
        # With no shape to go by, the worker that seems able to run it may be this very one.
        is_runnable = (is_by_name or message.marks.shape is not None) and self._roster.can_run(
            message.task, message.queue, message.marks.shape
        )
        return patience.next_row(message, reason, self._now, is_runnable)

    def _give_up(self, arrival: Arrival, row: Row) -> None:
        message = row.message
        reason = (
            f"{row.reason}, after {message.marks.requeues or 0} requeues. Deploy a worker that can "
            f"run it on queue {message.queue}, or list its name in RENAMED or RETIRED"
        )
        endings.fail(self._app, message.request(self._accept), arrival.problem, reason)
        if isinstance(arrival.problem, NotRegistered):
            task_unknown.send(
                sender=self._consumer,
                message=arrival.delivery,
                exc=KeyError(message.task),
                name=message.task,
                id=message.task_id,
            )
