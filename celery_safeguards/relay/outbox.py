"""The publish loop: send rows that we own, and note each that the broker has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from itertools import groupby
from math import inf
from time import monotonic

from django.db import Error
from kombu import Connection

from celery_safeguards import backends, conf, lifecycle, lineage, signals
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Row, State, derived_id, in_batches
from celery_safeguards.lifecycle import LEASE, Failure, Skipped
from celery_safeguards.policy import backend_of
from celery_safeguards.relay import records
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.publisher import Attempt, Publisher
from celery_safeguards.relay.transport import PartlyRefused, PublishResult
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import App, Request
from celery_safeguards.utils.text import describe
from celery_safeguards.utils.threads import Job

#: Seconds of a lease that must be left for a publish to begin.
LEASE_MARGIN = 5
POLL_EVERY = 0.1
#: A publish that its caller has left gets a lease's time, plus that of its bytes at this rate.
MIN_PUBLISH_RATE = 50_000
MIN_RETRIES = 2


class Role(Enum):
    CALLER = auto()
    WORKERS_RELAY = auto()
    DEDICATED_RELAY = auto()


class OutboxPublisher:
    """Sends one owner's rows. A relay waits for a slow broker. A caller leaves that to a thread.

    `lease_ends` is on the monotonic clock, and no later than the database would say.
    """

    def __init__(
        self,
        app: App,
        publisher: Publisher,
        database: Database,
        owner: int,
        lease_ends: float,
        role: Role = Role.CALLER,
    ) -> None:
        self._role, self.is_relay = role, role is not Role.CALLER
        self.app, self.publisher, self.database = app, publisher, database
        self.owner, self._first_lease_ends = owner, lease_ends

    def send(self, rows: Sequence[Row], lent: Connection | None = None) -> None:
        unsent: list[Row] = []
        for batch in [list(rows)] if len(rows) == 1 else _batches(rows):
            if self.publisher.outage:
                unsent += batch
            else:
                self._send_batch(batch, lent)
        if unsent:
            self.release(unsent)

    def _send_batch(self, rows: list[Row], lent: Connection | None) -> None:
        lease_ends = self._first_lease_ends
        if lease_ends - monotonic() <= LEASE_MARGIN:
            lease_ends = monotonic() + LEASE
            if not (rows := self.renew(rows)):
                return
        attempt = Attempt(self.publisher, [row.message for row in rows], lent)
        attempt.result.deadline = lease_ends - 1
        is_recorded = False
        try:
            if self._await(attempt.start(), rows, may_leave=not (self.is_relay or attempt.lent)):
                self._record(rows, attempt.result)
                is_recorded = True
        finally:
            # Also after a signal's exception: a row that is sent and not noted goes twice.
            if not is_recorded and self.may_finish_later(rows):
                Job(partial(self._finish, attempt, rows)).start(delays_exit=True)

    def _await(
        self, attempt: Attempt, rows: list[Row], may_leave: bool, until: float = inf
    ) -> bool:
        """Keep the lease while the broker works. False if the wait ended before the attempt."""
        result = attempt.result
        while not attempt.wait(POLL_EVERY):
            if 0 < result.deadline < monotonic() + LEASE_MARGIN:
                with suppress(Error):
                    renewed_at = monotonic()
                    is_ours = len(self.renew(rows)) == len(rows)
                    result.deadline = renewed_at + LEASE - 1 if is_ours else 0
            is_stalled = attempt.is_stalled()
            if monotonic() > until or (is_stalled and may_leave and self.may_leave(rows, result)):
                return False
        return True

    def _finish(self, attempt: Attempt, rows: list[Row]) -> None:
        """A broker that is only slow has these messages: released now, they would go twice."""
        size = sum(row.size for row in rows)
        until = monotonic() + LEASE + size / MIN_PUBLISH_RATE
        if attempt.cancel_unless_started() or not self._await(
            attempt, rows, may_leave=False, until=until
        ):
            attempt.result.deadline = 0
        with suppress(Error):  # The lease will end, and a relay will send them.
            self._record(rows, attempt.result)

    def may_leave(self, rows: list[Row], result: PublishResult) -> bool:
        """Whether the caller can leave a slow attempt, since the rows are safe in the table."""
        return True

    def may_finish_later(self, rows: list[Row]) -> bool:
        return not self.is_relay

    def _record(self, rows: list[Row], result: PublishResult) -> None:
        """Record what became of a batch. After an interruption it can be called again."""
        unsettled = result.unsettled(len(rows))
        if sent := [rows[position] for position in list(result.sent)]:
            try:
                self.note_sent(sent)
            finally:
                self._announce(sent)
        if unanswered := [rows[position] for position in unsettled if position in result.tried]:
            self.doubt(unanswered)
        failures = [(self._to_retry(rows[at], error), error) for at, error in result.refused]
        # A message can itself break the connection, and must not block the rest for ever.
        if (
            unsettled
            and result.outage
            and self.is_relay
            and self.publisher.recover(needs_proof=True)
        ):
            failures += [(rows[position], result.outage) for position in unsettled]
        elif unsettled:
            self.release([rows[position] for position in unsettled])
        if failures:
            self.retry_later(failures)

    def _to_retry(self, row: Row, error: Exception) -> Row:
        """A queue that took the message would claim its row, and so end the tries for the others.

        So they go on in a row that is not the token's. Each queue drops the copies that follow.
        """
        if not isinstance(error, PartlyRefused):
            return row
        if not row.is_tracked:
            self.doubt([row])
            return row
        message = replace(row.message, header=replace(row.message.header, resent=True))
        rest = replace(row, id=derived_id(row.id), message=message, in_doubt=True)
        if row.is_stored:
            rest.state, rest.owner, rest.delay = State.WAITING, self.owner, LEASE
            self.database.run(Environment(self.app).store, [rest])
            self.database.run(lifecycle.delete_unclaimed, row.id, self.owner)
        return rest

    def _announce(self, rows: list[Row]) -> None:
        for row in rows:
            message = row.message
            if not self.is_relay:
                event = signals.sent
            else:
                was_parked = message.header.kept_at is not None and row.state != State.HELD
                event = signals.requeued if was_parked else signals.relayed
            if not row.is_announced:
                row.is_announced = True
                event.emit(message.task, task_id=message.task_id, queue=message.queue)

    def renew(self, rows: list[Row]) -> list[Row]:
        """Returns the rows that are still ours."""
        owned = self.database.run(lifecycle.renew, _ids(rows), self.owner)
        return [row for row in rows if row.id in owned or not row.is_stored]

    def note_sent(self, rows: list[Row]) -> None:
        if untracked := [row for row in rows if row.is_stored and not row.is_tracked]:
            # One with a token stood in for its task's own row: see `_to_retry`.
            if own := [Row.of_sent(row.message) for row in untracked if row.message.header.token]:
                self.database.run(Environment(self.app).record_sent, own)
            self.database.run(lifecycle.delete, untracked)
        if owners := dict.fromkeys(_ids([row for row in rows if row.is_tracked]), self.owner):
            if self.is_relay:
                self.database.run(lifecycle.sent, owners)
            else:
                records.of(self.database.alias).add_sent(owners, self.database)

    def doubt(self, rows: list[Row]) -> None:
        for row in rows:
            row.in_doubt = True
        if ids := _ids(rows):
            self.database.run(lifecycle.doubt, ids, self.owner)

    def release(self, rows: list[Row]) -> None:
        # The queue in hand goes to the back: on SQS, it may be the only one that fails.
        others = [row for row in rows if row.message.queue != rows[0].message.queue]
        in_hand = [row for row in rows if row.message.queue == rows[0].message.queue]
        for part in filter(None, (others, in_hand)):
            self.database.run(lifecycle.release, _ids(part), self.owner)

    def retry_later(self, failures: list[tuple[Row, Exception]]) -> None:
        alike = defaultdict(list)
        for row, error in failures:
            alike[row.attempts, f"could not be sent ({describe(error)})"].append(row)
        for (_, reason), rows in alike.items():
            self.postpone_or_fail(rows, reason)

    def postpone_or_fail(self, rows: list[Row], reason: str) -> None:
        """For rows that have failed equally often."""
        if (delay := back_off(rows[0].attempts)) is None:
            self.finalize(rows, Failure(RuntimeError(f"The task {reason}."), reason))
            return
        self.database.run(lifecycle.postpone, _ids(rows), self.owner, reason, delay)
        for row in rows:
            log.will_retry(row.message.task, reason)

    def finalize(self, rows: list[Row], ending: Skipped | Failure) -> None:
        """While the result backend is away they are put off, so that other rows are still sent."""
        needed = {backend_of(self.app, row.message.task) for row in rows}
        if not all(map(backends.takes_results, needed)):
            self.database.run(lifecycle.release, _ids(rows), self.owner, lifecycle.END_AGAIN_AFTER)
            return
        data_only = not (self._role is Role.WORKERS_RELAY or lineage.in_worker())

        def ending_of(row: Row) -> tuple[Request, Skipped | Failure]:
            return row.message.request(self.app, data_only=data_only), ending

        lifecycle.finalize_rows(self.app, self.database, self.owner, rows, ending_of)


def back_off(attempts: int) -> float | None:
    """Seconds until a row is tried again, after `attempts` earlier failures. None: give up."""
    settings = conf.settings()
    if attempts >= max(settings.max_requeues, MIN_RETRIES):
        return None
    return float(min(2 ** min(attempts, 20), settings.requeue_delay))


def _batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    # A row that has failed goes alone, where it can spoil no other.
    for has_failed, run in groupby(rows, lambda row: row.attempts > 0):
        if has_failed:
            yield from ([row] for row in run)
        else:
            yield from in_batches(list(run))


def _ids(rows: Sequence[Row]) -> list[int]:
    return [row.id for row in rows if row.is_stored]
