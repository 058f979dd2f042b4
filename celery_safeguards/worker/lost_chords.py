"""Failing the chords that a result backend has forgotten, as it shared the broker's Redis.

Their members are sent again, or go on running. Celery would never send the body, nor say so.
"""

from collections import defaultdict
from contextlib import suppress
from time import monotonic

from celery import states
from celery.exceptions import ChordError
from django.db.models import Q

from celery_safeguards import backends, canvas, lifecycle, signals
from celery_safeguards.db import observations, rows
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Row, State, derived_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header, Message
from celery_safeguards.models import StoredMessage
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils.protocols import App, Backend, Step
from celery_safeguards.utils.timestamps import span
from celery_safeguards.worker.chords import in_workflows

#: A chord with a member this many seconds old may still be being sent, and has no size yet.
SENT_WITHIN = 1
REASON = "the result backend has lost its chord, so nothing would send it. Call the chord again"


class LostChords:
    def __init__(self, app: App, database: Database, environment: Environment) -> None:
        self._app, self._database, self._environment = app, database, environment
        self._checked_at = float("-inf")

    @property
    def _backend(self) -> Backend | None:
        return backends.redis_backend(self._app)

    def is_due(self, lost_ago: float) -> bool:
        """Once after each loss. `lost_ago` is the seconds since the broker's last."""
        return self._backend is not None and lost_ago < monotonic() - self._checked_at

    def check(self, now: int, lost_ago: float) -> None:
        """Read `now` first. A new Redis counts as a loss, just before its first message."""
        began, is_done = monotonic(), True
        lost_at, lately = now - span(lost_ago), now - span(SENT_WITHIN)
        for group, (body, members) in self._chords(lost_at, lately).items():
            older = [row for row in members if (row.created_at or 0) < lost_at]
            if not older or backends.knows_chord(self._backend, group):
                continue
            if any((row.created_at or 0) > lately for row in members):
                is_done = False
            elif any(map(self._has_yet_to_end, older)):  # Or the chord has just been completed.
                self._fail(group, body, older[0].message)
        if is_done:
            self._checked_at = began

    def _chords(self, before: int, after: int) -> dict[str, tuple[Step, list[Row]]]:
        """Each with its body, and with the pending tasks of these ages that it waits for."""
        wanted = Q(state__in=State.PENDING) & ~Q(created_at__range=(before, after))
        wanted &= Q(origin__in=self._environment.own_origins(self._database))
        bodies, members = {}, defaultdict(list)
        for row, request in in_workflows(self._app, self._database, wanted):
            row.message.body = b""  # These add up.
            with suppress(Exception):  # Its workflow may be malformed.
                for group, body in canvas.awaiting_chords(request).items():
                    bodies[group] = body
                    members[group].append(row)
        return {group: (body, members[group]) for group, body in bodies.items()}

    def _has_yet_to_end(self, row: Row) -> bool:
        result = backends.result_of(self._app, row.message.task, row.message.task_id)
        if result.state in states.READY_STATES:
            return False
        return self._database.run(_is_surely_pending, self._environment.namespace, row.id)

    def _fail(self, group: str, body: Step, member: Message) -> None:
        """The body gets a failed row. It has no message, since that needs the members' results."""
        row_id, first = derived_id(self._environment.namespace, group), next(canvas.steps_in(body))
        if self._database.run(rows.created_at, row_id):
            return
        task_id = canvas.options_of(first).get("task_id") or group
        message = Message.unreadable(first["task"], task_id, member.queue, Header(token=row_id))
        with lifecycle.logging_errors(message.request(self._app, data_only=True), "end the chord"):
            canvas.fail_chord(self._app, body, ChordError(f"The chord was lost: {REASON}."))
        failed = Row(row_id, State.FAILED, message, message.envelope(), None, reason=REASON)
        self._database.run(self._environment.store, [failed])
        signals.given_up.emit(message.task, task_id=task_id, queue=message.queue, reason=REASON)


def _is_surely_pending(connection: Connection, namespace: str, row_id: int) -> bool:
    """A consumer that does not report may have run it, or the database may have forgotten."""
    found = StoredMessage.objects.using(connection.alias).filter(id=row_id).defer("body").first()
    if found is None or found.state not in (State.QUEUED, State.RUNNING):
        return found is not None and found.state in State.PENDING and not found.in_doubt
    since = found.aged_from or found.created_at
    is_shared = observations.history(connection, namespace, found.queue).may_be_shared(since)
    return since >= observations.restarted_at(connection) and not (is_shared and not found.worker)
