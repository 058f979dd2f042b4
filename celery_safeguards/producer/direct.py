"""Publishing messages that have no row. What the broker does not take gets one at once."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from math import inf
from time import monotonic

from django.db import Error
from kombu import Connection as BrokerConnection
from kombu.exceptions import OperationalError as BrokerError

from celery_safeguards import signals
from celery_safeguards.db import schema, transactions
from celery_safeguards.db.connections import (
    BANS_ON_QUERIES,
    CALL_TIMEOUT,
    Database,
    DatabaseTimeout,
)
from celery_safeguards.db.rows import Row, State, random_id
from celery_safeguards.lifecycle import LEASE
from celery_safeguards.message import Message
from celery_safeguards.producer import beat
from celery_safeguards.relay import publisher, records
from celery_safeguards.relay.outbox import OutboxPublisher
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.transport import PublishResult
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import describe

STORE_ERRORS = (Error, schema.NotMigrated, *BANS_ON_QUERIES)
#: A large write gets more time than `CALL_TIMEOUT`, at this many bytes a second.
MIN_WRITE_RATE = 500_000


def store(
    app: App, alias: str, rows: Sequence[Row], state: str, delay: float, owner: int | None = None
) -> None:
    """Write rows where no rollback of the caller's can take them. After an error there are none."""
    timeout = CALL_TIMEOUT + sum(row.size for row in rows) / MIN_WRITE_RATE
    deadline = monotonic() + timeout

    def unless_too_late() -> None:
        if monotonic() > deadline:  # The caller has gone on, and has sent them in another way.
            raise DatabaseTimeout

    for row in rows:
        row.state, row.delay, row.owner = state, delay, owner
    database = Database(alias, timeout=timeout, outlives_rollback=True, apart=True)
    database.run(Environment(app).store, rows, unless_too_late)
    for row in rows:
        row.is_stored = True
    if state == State.WAITING and beat.is_tick(rows[0]):
        with suppress(Error):  # The next tick tries again.
            database.run(beat.drop_older_ticks, rows[0])


class DirectPublisher(OutboxPublisher):
    """The publish loop, for rows that are written only once the broker is slow or refuses."""

    def __init__(self, app: App, alias: str) -> None:
        database = Database(alias, outlives_rollback=True)
        super().__init__(app, publisher.for_callers(app), database, random_id(), inf)
        self._can_store = True

    def may_leave(self, rows: list[Row], result: PublishResult) -> bool:
        # None is left if the broker has just answered after all.
        unsettled = [rows[position] for position in result.unsettled(len(rows))]
        if not unsettled or transactions.holder_of_write_lock(self.database.alias):
            return False
        if self._can_store:
            stored_at = monotonic()
            try:
                store(self.app, self.database.alias, unsettled, State.WAITING, LEASE, self.owner)
            except STORE_ERRORS as error:
                raise_if_interrupt(error)
                self._can_store = False  # So wait for the broker, as stock Celery does.
            else:
                result.deadline = stored_at + LEASE - 1
                return True
        return False

    def may_finish_later(self, rows: list[Row]) -> bool:
        return any(row.is_stored for row in rows)

    def note_sent(self, rows: list[Row]) -> None:
        super().note_sent(rows)
        self._add_rows(rows)

    def release(self, rows: list[Row]) -> None:
        if rows[0].is_stored:
            super().release(rows)
        else:
            self._store_unsent(rows, self.publisher.outage or ConnectionError("it did not answer"))

    def retry_later(self, failures: list[tuple[Row, Exception]]) -> None:
        super().retry_later([(row, error) for row, error in failures if row.is_stored])
        if unstored := [(row, error) for row, error in failures if not row.is_stored]:
            self._store_unsent([row for row, _ in unstored], unstored[0][1])
        for row, error in unstored:
            log.will_retry(row.message.task, f"could not be sent ({describe(error)})")

    def _store_unsent(self, rows: list[Row], cause: Exception) -> None:
        if locked := transactions.holder_of_write_lock(self.database.alias):
            transactions.watch(locked).afterwards.append(partial(self._store_or_log, rows, cause))
        else:
            self._store_or_raise(rows, cause)

    def _store_or_raise(self, rows: list[Row], cause: Exception) -> None:
        try:
            store(self.app, self.database.alias, rows, State.WAITING, 0)
        except STORE_ERRORS as error:
            raise_if_interrupt(error)
            # What we know of the outage may be stale, and there is no other way left.
            sent = self.publisher.publish([row.message for row in rows], in_outage_too=True).sent
            self._add_rows([rows[position] for position in sent])
            self._announce([rows[position] for position in sent])
            if unsent := len(rows) - len(sent):
                raise BrokerError(
                    f"{unsent} tasks were not sent: neither the broker ({describe(cause)}) "
                    f"nor the database ({describe(error)}) took them."
                ) from error

    def _store_or_log(self, rows: list[Row], cause: Exception) -> None:
        try:
            self._store_or_raise(rows, cause)
        except BrokerError as error:
            lost = (row.message for row in rows if not row.is_announced)
            labels = ", ".join(log.label(message.task, message.task_id) for message in lost)
            log.logger.error("Lost %s. %s", labels, error)

    def _add_rows(self, sent: Sequence[Row]) -> None:
        if unstored := [row for row in sent if row.is_tracked and not row.is_stored]:
            records.of(self.database.alias).add_rows(self.app, unstored)


def publish_elsewhere(app: App, connection: BrokerConnection, message: Message) -> None:
    """For a broker that no relay knows, so that a failure is the caller's to see."""
    result, apps_own = PublishResult(), publisher.for_callers(app)
    if connection is apps_own.template:
        apps_own.send([message], result)
    else:
        temporary = publisher.for_background(connection)
        temporary.send([message], result)
        temporary.close()
    if not result.sent:
        error = result.outage or result.refused[0][1]
        raise BrokerError(
            f"Task {log.label(message.task, message.task_id)} was not sent to "
            f"{connection.as_uri()}: {describe(error)}"
        ) from error
    signals.sent.emit(message.task, task_id=message.task_id, queue=message.queue)
