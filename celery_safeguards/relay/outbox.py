"""Publishing rows that we own, and deleting each once the broker has it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from threading import Thread
from time import monotonic

from celery import Celery
from django.db import Error

from celery_safeguards import conf, endings, lifecycle, running, signals
from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Row
from celery_safeguards.message import accepted_content
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.relay.transport import TIME_PER_BATCH, AwaitLate, Report
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe

#: Seconds for which a claimed row is its publisher's alone.
LEASE = 15
#: Seconds for which a slow broker's answer is awaited, within one lease.
LATE_ANSWER_WITHIN = 10
FEWEST_RETRIES = 2


@dataclass
class Courier:
    app: Celery
    database: Database
    publisher: Publisher
    owner: int
    #: True in a relay, which looks into a failure. The caller of a task just leaves it there.
    is_relay: bool = False
    #: The same database, for another thread. With it, only that thread waits for a slow broker.
    background: Database | None = None

    def deliver(self, rows: Sequence[Row], lease_ends: float) -> None:
        """`lease_ends` is on the monotonic clock, and no later than the database would say."""
        for batch in [list(rows)] if len(rows) == 1 else _batches(rows):
            self._deliver_batch(batch, lease_ends)

    def _deliver_batch(self, rows: list[Row], lease_ends: float) -> None:
        longest_publish = TIME_PER_BATCH + 3 * self.publisher.timeout + 1
        while rows and self.publisher.outage is None:
            if monotonic() + longest_publish > lease_ends:
                lease_ends = monotonic() + LEASE
                owned = self.database.run(lifecycle.renew, _ids(rows), self.owner, LEASE)
                if not (rows := [row for row in rows if row.id in owned]):
                    return
            start_by = lease_ends - longest_publish
            report = self.publisher.publish([row.message for row in rows], start_by, True)
            batch, rows = rows, self._settle(rows, report)
            if report.await_late and self.background:
                return self.await_in_background(batch, rows, report.await_late)
            if report.await_late:
                return self._await_late(batch, rows, report.await_late)
            if report.outage:
                # A message can itself break the connection, and must not block the rest for ever.
                if rows and self.is_relay and self.publisher.is_proven_up():
                    return self._retry_later([(row, report.outage) for row in rows])
                break
        return self._give_back(rows)

    def _give_back(self, rows: list[Row]) -> None:
        # The queue in hand goes to the back: on SQS, it may be the only one that fails.
        others = [row for row in rows if row.message.queue != rows[0].message.queue]
        in_hand = [row for row in rows if row.message.queue == rows[0].message.queue]
        for part in filter(None, (others, in_hand)):
            self.database.run(lifecycle.give_back, _ids(part), self.owner)

    def await_in_background(self, batch: list[Row], unsettled: list[Row], wait: AwaitLate) -> None:
        courier = replace(self, database=self.background or self.database)

        def await_late() -> None:
            with suppress(Error):  # The lease will end, and a relay will send them.
                courier._await_late(batch, unsettled, wait)

        # No daemon: a script that exits now would leave rows of tasks that the broker has.
        with suppress(RuntimeError):
            Thread(target=await_late, name="safeguards-late-answer", daemon=False).start()

    def _await_late(self, batch: list[Row], unsettled: list[Row], wait: AwaitLate) -> None:
        """A broker that is only slow has these messages: given back now, they would go twice."""
        try:
            self.database.run(lifecycle.renew, _ids(unsettled), self.owner, LEASE)
        except BaseException:
            wait(0)
            raise
        self._settle(batch, Report(sent=wait(LATE_ANSWER_WITHIN)))
        self.database.run(lifecycle.give_back, _ids(unsettled), self.owner)

    def _settle(self, rows: list[Row], report: Report) -> list[Row]:
        """Record a report. Returns the rows that it leaves open."""
        if sent := [rows[position] for position in report.sent]:
            try:
                self.database.run(lifecycle.delete, _ids(sent))
            finally:
                self._announce(sent)
        if report.refused:
            self._retry_later([(rows[position], error) for position, error in report.refused])
        return report.left_open(rows)

    def _announce(self, rows: list[Row]) -> None:
        for row in rows:
            message = row.message
            if not self.is_relay:
                event = signals.sent
            else:
                event = signals.relayed if message.header.kept_at is None else signals.requeued
            event.emit(message.task, task_id=message.task_id, queue=message.queue)

    def _retry_later(self, failures: list[tuple[Row, Exception]]) -> None:
        alike = defaultdict(list)
        for row, error in failures:
            alike[row.attempts, f"could not be sent ({describe(error)})"].append(row)
        for (attempts, reason), rows in alike.items():
            delay = back_off(attempts)
            self.database.run(lifecycle.postpone, _ids(rows), self.owner, reason, delay)
            for row in rows:
                if delay is None:
                    pickle = self.is_relay or running.in_worker()
                    request = row.message.request(accepted_content(self.app, pickle=pickle))
                    endings.fail(self.app, request, RuntimeError(f"The task {reason}."), reason)
                else:
                    log.will_retry(row.message.task, reason)


def back_off(attempts: int) -> float | None:
    """Seconds until a row is tried again, after `attempts` earlier failures. None: give up."""
    settings = conf.settings()
    if attempts >= max(settings.max_requeues, FEWEST_RETRIES):
        return None
    return float(min(2 ** min(attempts, 20), settings.requeue_delay))


def _batches(rows: Sequence[Row]) -> Iterator[list[Row]]:
    # A row that has failed goes alone, where it can spoil no other.
    for has_failed, run in groupby(rows, lambda row: row.attempts > 0):
        if has_failed:
            yield from ([row] for row in run)
        else:
            yield from sql.batches((row, lifecycle.size_of(row)) for row in run)


def _ids(rows: Sequence[Row]) -> list[int]:
    return [row.id for row in rows]
