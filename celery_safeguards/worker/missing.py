"""What becomes of a queued task whose message has left its queue, and has not been claimed.

It is sent again only on evidence of a fault, and only where no other consumer may have run it.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from enum import Enum, auto
from time import time

from celery import states
from kombu import Queue

from celery_safeguards import backends, conf, lifecycle, routing, signals
from celery_safeguards.backends import CLOCK_SKEW
from celery_safeguards.claim import Claim
from celery_safeguards.db import observations, revocations, schema, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.observations import QueueHistory
from celery_safeguards.db.rows import Holder, State, queues_with, stored_header, task_ids_in
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header, Message, load_declaration
from celery_safeguards.models import Observation, StoredMessage
from celery_safeguards.policy import backend_of, find_task
from celery_safeguards.relay.ownership import Origin
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import END_OF_TIME, span
from celery_safeguards.worker.tries import with_next_try

#: Where no worker can be asked: the seconds after which a missing task counts as handed off.
HAND_OFF_AFTER = 60
#: Seconds by which a message that the broker delays may be late.
LATE_BY = 60
#: On a queue that is new to us, a few missing tasks may be running on an old worker that drains.
#: Its platform gives it half a minute, unless told otherwise.
MAX_DRAINING, DRAINS_WITHIN = 16, 45
#: Seconds for which such a task's result is still looked for, after it was reported as gone.
REVIEW_FOR = 24 * 3600

GONE = (
    "it is gone from its queue, and no worker had it: "
    "it was purged, deleted, evicted or dead-lettered"
)
FORGOTTEN = (
    "it is gone from its queue, and the database has restarted or been restored since it was sent, "
    "so it may have run"
)
UNRECORDED = (
    "it is gone from its queue, and a worker has died since it was sent. It was purged, or that "
    "worker took it while the database was away, so it may have run"
)


@dataclass(frozen=True)
class Findings:
    queue: str
    history: QueueHistory
    #: Only a row that was sent before this instant is missing.
    sent_before: int
    #: The broker may have lost what was sent at these instants.
    lost: Sequence[range]
    can_ask: bool
    #: Whether each consumer that may be ours has answered.
    is_complete: bool
    #: When a worker of the queue was last found dead.
    last_death: int = 0

    def may_have_lost(self, row: StoredMessage) -> bool:
        # One that a worker gave back has been in the broker since before its start.
        since = min(_sent_at(row), row.queued_at or END_OF_TIME)
        return any(since < each.stop and _sent_at(row) >= each.start for each in self.lost)


class Verdict(Enum):
    WAIT = auto()
    RESEND = auto()
    HAND_OFF = auto()
    FORGOTTEN = auto()
    #: Lost by a fault, if there are no more of these than that can have lost. Or else gone.
    UNEXPLAINED = auto()
    GONE = auto()
    #: Gone, or run by a worker that died before the database was back.
    UNRECORDED = auto()
    #: Gone, and revoked. The sweep of release 0.1 reads every queue, and knows no row.
    SWEPT = auto()


_REASONS = {Verdict.GONE: GONE, Verdict.FORGOTTEN: FORGOTTEN, Verdict.UNRECORDED: UNRECORDED}


class Judge:
    def __init__(self, app: App, database: Database, on_change: Callable[[], None]) -> None:
        self._app, self._database, self._on_change = app, database, on_change
        self._namespace, self._main = conf.namespace(app), Database(background=True)

    def decide(self, ids: Sequence[int], findings: Findings, is_being_swept: bool = False) -> None:
        run, history = self._database.run, findings.history
        missing = [
            row for some in sql.chunks(ids) for row in run(_read, some, findings.sent_before)
        ]
        missing = self._without_followed(missing, findings.sent_before)
        if is_being_swept:  # The sweep may have any of them. A copy harms only one that it ends.
            missing = [row for row in missing if findings.may_have_lost(row)]
            revoked = self._main.run(_revoked, self._namespace, missing)
            missing = [row for row in missing if row.id not in revoked]
            findings = replace(findings, is_complete=False)
        missing.sort(key=lambda row: (row.created_at, row.id))
        now, restarted_at = self._database.clock(), run(observations.restarted_at)
        identity, moved_at = run(schema.require).identity, run(observations.known_since)
        doubtful = {
            row.id
            for row in missing
            if _sent_at(row) < restarted_at
            or (_sent_at(row) < moved_at and Origin.load(row.origin).database != identity)
        }
        unshared = [row for row in missing if not history.may_be_shared(_sent_at(row))]
        ran = self._with_results(unshared)
        has_run = {row.id for row in ran}
        # Where the workers were being asked at the time, their answers count for more.
        asked_since = findings.can_ask and history.served_since
        if any(row.id not in doubtful and _sent_at(row) < (asked_since or now) for row in ran):
            run(observations.note_shared, self._namespace, findings.queue)
            history.shared_at = now
        by_verdict: dict[Verdict, list[StoredMessage]] = defaultdict(list)
        for row in missing:
            is_others = row.id in has_run or history.may_be_shared(_sent_at(row))
            verdict = (
                Verdict.HAND_OFF
                if is_others
                else self._verdict(row, findings, row.id in doubtful, now)
            )
            by_verdict[verdict].append(row)
        faults, spent = self._explain(by_verdict, findings, now)
        self._carry_out(by_verdict, findings)
        run(observations.spend_faults, faults, spent)

    def _without_followed(self, rows: list[StoredMessage], before: int) -> list[StoredMessage]:
        """End each that has sent its next try. It ran while the database was away."""
        followed = with_next_try(self._database, rows)
        for row_id in followed:
            reason = lifecycle.WAS_FOLLOWED
            self._database.run(
                lifecycle.end_missing, row_id, before, State.PASSED, reason, is_hidden=True
            )
        return [row for row in rows if row.id not in followed]

    def _verdict(
        self, row: StoredMessage, findings: Findings, is_doubtful: bool, now: int
    ) -> Verdict:
        message = _message(row)
        if message.is_delayed_by_broker():
            if (delay := (message.eta or 0) - time()) > 0:
                self._database.run(lifecycle.expect_later, row.id, delay)
            if delay > -LATE_BY or now - _sent_at(row) < span(LATE_BY):
                return Verdict.WAIT
        if findings.history.served_since is None or not (row.pinned or _has_plain_route(message)):
            return Verdict.HAND_OFF
        if is_doubtful:
            if findings.can_ask:
                return Verdict.FORGOTTEN if findings.is_complete else Verdict.WAIT
            return Verdict.HAND_OFF if _is_old(row, now) else Verdict.WAIT
        if findings.may_have_lost(row):
            return Verdict.RESEND
        if findings.can_ask and not findings.is_complete:
            return Verdict.WAIT
        # The broker has dropped it, and a relay will end it as expired.
        if findings.can_ask and "expiration" in message.properties and message.has_expired():
            return Verdict.RESEND
        return Verdict.UNEXPLAINED

    def _explain(
        self, by_verdict: dict[Verdict, list[StoredMessage]], findings: Findings, now: int
    ) -> tuple[list[Observation], int]:
        """More than the faults can have lost points to a purge, and that has to stay done.

        Returns the faults that count, and how much of them is used up. What is left of them may
        explain a task that is missed later.
        """
        unexplained = by_verdict.pop(Verdict.UNEXPLAINED, [])
        oldest = min(map(_sent_at, unexplained), default=0)
        faults = [fault for fault in findings.history.faults if fault.at >= oldest and fault.amount]
        last_fault = max((fault.at for fault in faults), default=0)
        covered = {row.id for row in unexplained if _sent_at(row) <= last_fault}
        revoked = self._main.run(_revoked, self._namespace, unexplained)
        at_most = sum(fault.amount for fault in faults)
        if len(covered) > at_most:
            covered -= revoked.keys()
        if (spent := len(covered)) > at_most:
            covered.clear()
        served_since = findings.history.served_since or now
        may_be_draining = len(unexplained) <= MAX_DRAINING and now - served_since < span(
            DRAINS_WITHIN
        )
        for row in unexplained:
            if row.id in covered:
                verdict = Verdict.RESEND
            elif not findings.can_ask:
                verdict = Verdict.HAND_OFF if _is_old(row, now) else Verdict.WAIT
            elif _sent_at(row) >= served_since and row.id in revoked:
                verdict, row.reason = Verdict.SWEPT, revoked[row.id]
            elif _sent_at(row) >= served_since:
                is_unsure = _sent_at(row) < findings.last_death and _runs_without_database(row)
                verdict = Verdict.UNRECORDED if is_unsure else Verdict.GONE
            elif not self._would_show(row, now):
                verdict = Verdict.HAND_OFF
            else:
                verdict = Verdict.WAIT if may_be_draining else Verdict.GONE
            by_verdict[verdict].append(row)
        return faults, spent

    def _carry_out(
        self, by_verdict: dict[Verdict, list[StoredMessage]], findings: Findings
    ) -> None:
        run, before = self._database.run, findings.sent_before
        lost = sorted(by_verdict[Verdict.RESEND], key=lambda row: (row.created_at, row.id))
        for ids in sql.chunks(row.id for row in lost):
            if count := run(lifecycle.resend, ids, Holder.NOBODY, before):
                template = "Sending %d tasks of queue %s again: the broker has lost them."
                log.logger.warning(template, count, printable(findings.queue))
                self._on_change()
        for ids in sql.chunks(row.id for row in by_verdict[Verdict.HAND_OFF]):
            run(lifecycle.hand_off, ids, before)
            template = "%d tasks of queue %s count as handed off: another consumer may have them."
            log.logger.info(template, len(ids), printable(findings.queue))
        for row in by_verdict[Verdict.SWEPT]:
            is_hidden = bool(_header(row).hidden)
            run(lifecycle.end_missing, row.id, before, State.REVOKED, row.reason, is_hidden)
        for verdict, reason in _REASONS.items():
            for batch in sql.chunks(by_verdict[verdict]):
                failed = set(run(lifecycle.fail_missing, [row.id for row in batch], before, reason))
                for row in batch:
                    if row.id in failed:
                        signals.given_up.emit(
                            row.task, task_id=row.task_id, queue=row.queue, reason=reason
                        )

    def withdraw_false_alarms(self, histories: Mapping[str, QueueHistory], now: int) -> None:
        """A task that was gone before we first served its queue may since have got a result."""
        with_failed = self._database.run(queues_with, self._namespace, State.FAILED)
        for queue, history in histories.items():
            since = history.served_since or 0
            if queue in with_failed and now - since < span(REVIEW_FOR):
                gone = self._database.run(_gone, self._namespace, queue, since)
                if ids := [row.id for row in self._with_results(gone)]:
                    self._database.run(lifecycle.delete_failed, ids)

    def _with_results(self, rows: Sequence[StoredMessage]) -> list[StoredMessage]:
        """Those that someone else has run. A result may also be that of another row with its id."""
        found = [row for row in rows if self._has_result(row)]
        ours = self._database.run(task_ids_in, State.STARTED, {row.task_id for row in found})
        return [row for row in found if row.task_id not in ours]

    def _has_result(self, row: StoredMessage) -> bool:
        result = backends.result_of(self._app, row.task, row.task_id)
        if result.state not in (states.SUCCESS, states.FAILURE):  # Anyone can store REVOKED.
            return False
        if row.started_at or row.ended_at:  # It may be an earlier run's.
            return (result.stored_at or 0) >= _sent_at(row)
        return result.stored_at is None or result.stored_at >= _sent_at(row) - span(CLOCK_SKEW)

    def _would_show(self, row: StoredMessage, now: int) -> bool:
        """Whether it would have a result by now, had another consumer run it."""
        task, kept_for = find_task(self._app, row.task), self._app.conf.result_expires
        if task is None or task.ignore_result or _message(row).headers.get("ignore_result"):
            return False
        seconds = kept_for.total_seconds() if isinstance(kept_for, timedelta) else kept_for
        is_recent = not seconds or now - _sent_at(row) < span(float(seconds))
        return is_recent and backends.keeps_results(backend_of(self._app, row.task))


def _read(connection: Connection, ids: Sequence[int], sent_before: int) -> list[StoredMessage]:
    found = StoredMessage.objects.using(connection.alias).filter(id__in=ids).defer("body")
    return [
        row
        for row in found
        if (row.state, row.worker) == (State.QUEUED, Holder.NOBODY) and _sent_at(row) < sent_before
    ]


def _revoked(
    connection: Connection, namespace: str, rows: Sequence[StoredMessage]
) -> dict[int, str]:
    return revocations.covered(connection, namespace, {row.id: _header(row) for row in rows})


def _gone(connection: Connection, namespace: str, queue: str, before: int) -> list[StoredMessage]:
    failed = StoredMessage.objects.using(connection.alias).filter(
        state=State.FAILED, namespace=namespace, worker=Holder.NOBODY, queue=queue
    )
    newest = failed.filter(aged_from__lt=before).order_by("-aged_from").defer("envelope", "body")
    return [row for row in newest[:MAX_DRAINING] if row.reason == GONE]


def _sent_at(row: StoredMessage) -> int:
    return row.aged_from or row.created_at


def _is_old(row: StoredMessage, now: int) -> bool:
    return now - _sent_at(row) > span(HAND_OFF_AFTER)


def _header(row: StoredMessage) -> Header:
    return stored_header(row.marks, row.created_at)


def _runs_without_database(row: StoredMessage) -> bool:
    return not Claim(_message(row)).needs_database


def _message(row: StoredMessage) -> Message:
    header = _header(row)
    with suppress(Exception):  # The relay reports a row that cannot be read.
        return Message.load(row.envelope, b"", header)
    return Message.unreadable(row.task, row.task_id, row.queue, header)


def _has_plain_route(message: Message) -> bool:
    """Whether it surely went to its row's queue. An exchange may have sent it anywhere."""
    if not message.exchange:
        return True
    if "x-delay" in message.headers or (message.is_delayed_by_broker() and message.eta is None):
        return False  # There is no telling when.
    declared = [each for each in map(load_declaration, message.declare) if isinstance(each, Queue)]
    bound = routing.bound_queues(declared, message.exchange, message.routing_key)
    return any(queue.name == message.queue for queue in bound)
