"""Keeping a backlog of parked tasks that no live worker can run out of the way of other tasks.

Such a row stays in the table until its patience ends, or a worker that can run it releases it.
A worker with no heartbeat may be able to run it too, so a few of each kind are still sent in each
REQUEUE_DELAY. If those do not come back, the others follow.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from math import inf
from time import monotonic, time
from typing import TypeAlias

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import pauses, sql
from celery_safeguards.db import rows as table
from celery_safeguards.db.capabilities import WorkerRegistry
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Row, State
from celery_safeguards.message import Header, Message
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.relay.unread import is_empty
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import SECOND

#: How many rows of one call are sent in each REQUEUE_DELAY.
SAMPLES = 10
#: How many may be on their way through one queue, and how many a second ask for a place there.
MAX_IN_FLIGHT, RATE = 100, 200
#: Seconds within which a worker of ours parks or fails a message that it has received.
RETURNS_WITHIN = 3
#: Seconds for which a message that has not come back is remembered, and what was learned from it.
REMEMBER_FOR = 60
MAX_DELAY = 3600

_BACK = (State.PARKED, State.PAUSED, State.FAILED)

#: A row's task, queue and call signature.
Call: TypeAlias = tuple[str, str, str]


@dataclass
class _Sent:
    call: Call
    at: float = field(default_factory=monotonic)
    quiet_since: float = field(default_factory=monotonic)
    #: Whether a later one has come back, so that this one has left the queue too.
    is_overtaken: bool = False


class ParkedThrottle:
    """For one relay."""

    def __init__(self, environment: Environment, database: Database, publisher: Publisher) -> None:
        self._environment, self._database, self._publisher = environment, database, publisher
        self._main, self._workers = Database(background=True), WorkerRegistry()
        #: By queue and task id.
        self._in_flight: dict[str, dict[str, _Sent]] = {}
        #: The calls that a worker with no heartbeat takes, each with when that was seen.
        self._taken: dict[Call, float] = {}
        self._samples: Counter[Call] = Counter()
        #: A worker pauses the rows of these scopes, which would spend their patience here.
        self._paused: set[str] = set()
        self._next_round = self._next_place = -inf

    def admit(self, leased: list[Row], owner: int) -> list[Row]:
        """Returns the rows to send. The lease of the others ends."""
        # One that was replayed, or had a worker or an ETA when it was parked, has no such time.
        parked = [r for r in leased if r.state == State.PARKED and r.message.header.patient_since]
        if not parked:
            return leased
        self._main.run(self._workers.refresh, self._environment.live_workers(self._main))
        now = self._main.clock()
        scopes = {scope for row in parked for scope in row.message.header.scopes or ()}
        self._paused = set(self._main.run(pauses.paused, self._environment.namespace, scopes))
        if monotonic() >= self._next_round:
            self._samples, self._next_round = Counter(), monotonic() + conf.settings().requeue_delay
        left = [
            staying
            for row in parked
            if not self._workers.can_run(*_call(row.message), row.message.header.misses)
            and (staying := self._leave_or_send(row, now))
        ]
        for some in sql.batches((row, len(row.message.header.dump())) for row in left):
            self._database.run(lifecycle.leave_parked, some, owner)
        ids = {row.id for row in left}
        return [row for row in leased if row.id not in ids]

    def _leave_or_send(self, row: Row, now: int) -> Row | None:
        """The row as it is to stay, or None if it may go."""
        message, call = row.message, _call(row.message)
        patience = patience_left(message.header, now)
        is_paused = not self._paused.isdisjoint(message.header.scopes or ())
        has_to_go = patience <= 0 or call in self._taken or is_paused
        in_flight = self._in_flight.setdefault(message.queue, {})
        if len(in_flight) < MAX_IN_FLIGHT and (has_to_go or self._samples[call] < SAMPLES):
            self._samples[call] += 1
            in_flight[printable(str(message.task_id))] = _Sent(call)
            return None
        if has_to_go:
            self._next_place = max(self._next_place, monotonic() + 0.5) + 1 / RATE
            # The longer no place has freed, the less it is worth asking again.
            full_for = monotonic() - max(each.at for each in in_flight.values())
            delay = self._next_place - monotonic() + min(full_for**2, MAX_DELAY)
        else:
            delay = min(patience, MAX_DELAY)
            message.header.requeues = conf.settings().max_requeues
        return replace(row, delay=min(delay, (message.expires or inf) - time()))

    def follow_up(self) -> None:
        """See what has become of those that were sent. Call it often, with no row leased."""
        since = monotonic() - REMEMBER_FOR
        self._taken = {call: at for call, at in self._taken.items() if at > since}
        for queue, sent in list(self._in_flight.items()):
            back = self._database.run(table.task_ids_in, _BACK, sent)
            _note_returns(sent.values(), [sent[key].at for key in back])
            away = {k: s for k, s in sent.items() if k not in back and s.quiet_since > since}
            # On a queue that is never empty, nothing else shows that an untracked one was taken.
            self._release({s.call for k, s in sent.items() if k not in back and k not in away})
            if away := self._without_taken(queue, away):
                self._in_flight[queue] = away
            else:
                del self._in_flight[queue]

    def _without_taken(self, queue: str, away: dict[str, _Sent]) -> dict[str, _Sent]:
        if not away:
            return {}
        taken = self._database.run(table.task_ids_in, State.STARTED, away)
        all_left, overdue = is_empty(self._publisher, queue), monotonic() - RETURNS_WITHIN
        left = {key for key, each in away.items() if all_left or each.is_overtaken}
        taken |= {key for key in left if away[key].quiet_since < overdue}
        self._release({away[key].call for key in taken})
        taken |= {key for key in left if away[key].call in self._taken}
        return {key: each for key, each in away.items() if key not in taken}

    def _release(self, calls: set[Call]) -> None:
        for call in calls - self._taken.keys():
            stored = printable(call[0]), printable(call[1]), call[2]
            namespace = self._environment.namespace
            for origin in self._environment.own_origins(self._database):
                self._database.run(lifecycle.release_parked, namespace, origin, stored)
            self._taken[call], self._next_place = monotonic(), -inf


def patience_left(header: Header, now: int) -> float:
    """The seconds until a parked message that is sent now, and every REQUEUE_DELAY, would fail."""
    delay, requeues = conf.settings().requeue_delay, conf.settings().max_requeues
    waited = (now - (header.patient_since or now)) / SECOND
    return max(delay * requeues - waited, delay * (requeues - (header.requeues or 0)))


def _call(message: Message) -> Call:
    return message.task, message.queue, table.shape_of(message)


def _note_returns(sent: Collection[_Sent], back: Collection[float]) -> None:
    """`back` has the times at which those that have just come back were sent."""
    oldest, newest = min(back, default=inf), max(back, default=-inf)
    for each in sent:
        # While older ones come back, the later ones may only be in line behind them.
        if each.at >= oldest:
            each.quiet_since = monotonic()
        if each.at < newest and not each.is_overtaken:
            each.is_overtaken, each.quiet_since = True, monotonic()
