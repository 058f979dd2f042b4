"""Publishing messages that have no row. What the broker does not take gets one."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import kombu
from celery import Celery
from django.db import Error
from kombu.exceptions import OperationalError as BrokerError

from celery_safeguards import conf, lifecycle, signals
from celery_safeguards.db import connections, schema, sql, transactions
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Row, State, random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Message
from celery_safeguards.relay import publisher
from celery_safeguards.relay.outbox import LEASE, Courier
from celery_safeguards.relay.transport import AwaitLate
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe

_STORE_ERRORS = (Error, schema.NotMigrated, *connections.BANS_ON_QUERIES)


def publish_or_store(app: Celery, rows: Sequence[Row]) -> None:
    unsent, cause = _publish(app, rows)
    if not unsent or cause is None:
        return
    if locked := _holder_of_write_lock():
        transactions.watch(locked).afterwards.append(partial(_store_or_log, app, unsent, cause))
    else:
        _store_or_raise(app, unsent, cause)


def publish_elsewhere(connection: kombu.Connection, message: Message) -> None:
    """No relay would know this broker, so a failure is the caller's to see."""
    try:
        publisher.publish_once(connection, message)
    except Exception as error:
        raise BrokerError(
            f"Task {log.label(message.task, message.task_id)} was not sent to "
            f"{connection.as_uri()}: {describe(error)}"
        ) from error
    _announce(message)


def store(
    app: Celery, rows: Sequence[Row], state: str, delay: float, owner: int | None = None
) -> None:
    first_id = random_id()
    for position, row in enumerate(rows):
        row.id, row.state, row.delay, row.owner = first_id + position, state, delay, owner
    _database().run(_keep, conf.namespace(app), rows)


def _database() -> Database:
    return Database(timeout=connections.CALL_TIMEOUT, outlives_rollback=True)


def _keep(connection: Connection, namespace: str, rows: Sequence[Row]) -> None:
    schema.require(connection)
    lifecycle.keep(connection, namespace, rows)


def _holder_of_write_lock() -> Connection | None:
    """SQLite has one writer. If that is our caller, another connection would wait in vain."""
    alias = conf.settings().database
    for connection in transactions.open_connections():
        if (connection.alias, connection.vendor) == (alias, "sqlite"):
            return connection if sql.may_have_written(connection) else None
    return None


def _store_or_raise(app: Celery, rows: Sequence[Row], cause: Exception) -> None:
    try:
        store(app, rows, State.WAITING, 0)
    except _STORE_ERRORS as error:
        broker = publisher.for_callers(app)
        # What we know of the outage may be stale, and there is no other way left.
        if broker.outage and broker.recover() and not (rows := _publish(app, rows)[0]):
            return
        raise BrokerError(
            f"{len(rows)} tasks were not sent: neither the broker ({describe(cause)}) "
            f"nor the database ({describe(error)}) took them."
        ) from error


def _store_in_doubt(app: Celery, tried: list[Row], unsettled: list[Row], wait: AwaitLate) -> bool:
    """Keep rows that a slow broker may have, under a lease, until it answers."""
    owner, database = random_id(), Database()
    with suppress(*_STORE_ERRORS):
        if not _holder_of_write_lock():
            store(app, unsettled, State.WAITING, LEASE, owner)
            courier = Courier(app, database, publisher.for_callers(app), owner)
            courier.await_in_background(tried, unsettled, wait)
            return True
    wait(0)
    return False


def _store_or_log(app: Celery, rows: Sequence[Row], cause: Exception) -> None:
    try:
        _store_or_raise(app, rows, cause)
    except BrokerError as error:
        labels = ", ".join(log.label(row.message.task, row.message.task_id) for row in rows)
        log.logger.error("Lost %s. %s", labels, error)


def _publish(app: Celery, rows: Sequence[Row]) -> tuple[list[Row], Exception | None]:
    """Returns the rows that the broker does not have, and the last reason why."""
    broker = publisher.for_callers(app)
    unsent, cause = [], None
    for batch in sql.batches((row, lifecycle.size_of(row)) for row in rows):
        while batch:
            report = broker.publish([row.message for row in batch], is_patient=True)
            for position in report.sent:
                _announce(batch[position].message)
            for position, cause in report.refused:
                reason = f"could not be sent ({describe(cause)})"
                log.will_retry(batch[position].message.task, reason)
                unsent.append(batch[position])
            tried, batch = batch, report.left_open(batch)
            if report.await_late and _store_in_doubt(app, tried, batch, report.await_late):
                batch = []
            if report.outage:
                unsent, cause, batch = unsent + batch, report.outage, []
    return unsent, cause


def _announce(message: Message) -> None:
    signals.sent.emit(message.task, task_id=message.task_id, queue=message.queue)
