"""A finished message on its way out: written just before the commit, published just after."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from time import monotonic
from typing import Any

import kombu
from celery import Celery, states
from celery.backends.base import Backend
from django.db import Error

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import schema, sql, transactions
from celery_safeguards.db.connections import CALL_TIMEOUT, Database
from celery_safeguards.db.hooks import Call
from celery_safeguards.db.rows import Row, State, random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Message
from celery_safeguards.producer import direct, holding, results
from celery_safeguards.producer.plans import Plan, read_stamp
from celery_safeguards.producer.subscriptions import subscribed
from celery_safeguards.relay import publisher
from celery_safeguards.relay.outbox import OutboxPublisher
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe, printable


class Outgoing(Call):
    #: Set once its row is written: when the relays may take it, on the monotonic clock.
    lease_ends: float | None = None
    #: Gives its result, if the caller still has that and its backend pushes states.
    listener: Callable[[], Any] = staticmethod(lambda: None)

    def __init__(
        self, app: Celery, message: Message, plan: Plan, elsewhere: kombu.Connection | None
    ) -> None:
        super().__init__(message.task_id, message.header)
        self.app = app
        #: The caller's own choice of broker, which no relay would know.
        self.elsewhere = elsewhere
        self.is_durable = elsewhere is None and plan.policy is not None and plan.policy.durable
        self.needs_stamp, self.may_be_held = plan.needs_stamp, plan.may_be_held
        self.later_scopes = plan.later_scopes
        # Encoded now, so that a header that cannot be stored fails its own call and no other.
        self.row = Row(0, State.WAITING, message, message.envelope(), is_stored=False)

    def on_drop(self, result: Any, release: Callable[[], None] | None, is_in_chord: bool) -> None:
        self._result, self._release, self._is_in_chord = weakref.ref(result), release, is_in_chord

    def drop(self) -> None:
        if (result := self._result()) is not None:
            results.mark_rolled_back(result)
            results.leave_trail(result)
        if self._release:
            self._release()
        # With Celery's own `apply_chord`, a task polls for the header, and would never stop.
        if self._is_in_chord and self.app.backend.apply_chord.__func__ is Backend.apply_chord:
            self.app.backend.store_result(self.task_id, results.rolled_back(), states.REVOKED)

    @classmethod
    def before_commit(cls, connection: Connection, hooks: Sequence["Outgoing"]) -> None:
        is_main = connection.alias == conf.settings().database
        durable = [each for each in hooks if each.is_durable and _fits(connection, each.row)]
        if durable and not _can_store(connection):
            durable = []
        # Stamped while the caller holds its row locks, so that the last to commit wins.
        if not is_main and any(outgoing.needs_stamp for outgoing in hooks):
            _stamp(hooks, read_stamp())
        for app, its_own in _by_app(durable):
            if (written_at := _write(connection, app, its_own)) and is_main:
                _stamp(hooks, written_at)
        if any(outgoing.needs_stamp and outgoing.header.stamp is None for outgoing in hooks):
            _stamp(hooks, sql.clock(connection))

    @classmethod
    def after_commit(cls, alias: str, hooks: Sequence["Outgoing"]) -> None:
        for app, its_own in _by_app([w for w in hooks if w.lease_ends is not None]):
            with _subscribed(app, its_own):
                _deliver(Database(alias, outlives_rollback=True), app, its_own)
        if rowless := [outgoing for outgoing in hooks if outgoing.lease_ends is None]:
            send_now(rowless)


def _subscribed(app: Celery, outgoings: Sequence[Outgoing]) -> AbstractContextManager[None]:
    listeners = [each.listener() for each in outgoings if each.row.state != State.HELD]
    return subscribed([each for each in listeners if each is not None], publisher.for_callers(app))


def send_now(outgoings: Sequence[Outgoing], lent: kombu.Connection | None = None) -> None:
    """Publish messages that have no row. What the broker does not take gets one."""
    with ExitStack() as each:  # One that fails does not stop the others.
        for app, its_own in _by_app(outgoings):
            each.enter_context(_subscribed(app, its_own))
        for app, its_own in _by_app([o for o in outgoings if o.elsewhere is None]):
            if rows := [o.row for o in its_own if not _held(o)]:
                each.callback(direct.DirectPublisher(app).send, rows, lent)
        for outgoing in reversed(outgoings):
            if outgoing.elsewhere:
                each.callback(
                    direct.publish_elsewhere, outgoing.app, outgoing.elsewhere, outgoing.row.message
                )


def _can_store(connection: Connection) -> bool:
    if schema.is_ready(connection):
        return True
    if connection.alias == conf.settings().database:
        template = "%s Until then, tasks are sent after the commit, but a crash can lose them."
        log.once(logging.ERROR, "migrate", template, schema.NotMigrated(connection.alias))
    else:
        template = (
            "Database %r takes no celery_safeguards rows, so a crash just after its commits can "
            "lose tasks. If it is not a replica, run `manage.py migrate --database %s`."
        )
        log.once(logging.ERROR, connection.alias, template, connection.alias, connection.alias)
    return False


def _fits(connection: Connection, row: Row) -> bool:
    if lifecycle.fits(connection, row):
        return True
    template = (
        "A %s task is too big for the database's max_allowed_packet. It is sent after the commit, "
        "but a crash can lose it."
    )
    log.once(logging.ERROR, ("too big", row.message.task), template, printable(row.message.task))
    return False


def _stamp(outgoings: Sequence[Outgoing], stamp: int) -> None:
    for outgoing in outgoings:
        if outgoing.header.stamp is None:
            outgoing.header.stamp = stamp


def _lease(connection: Connection, outgoings: Sequence[Outgoing]) -> float:
    """Make the rows ours, or held. Returns when relays may take ours, on the monotonic clock."""
    first_id, relay_after = random_id(), conf.settings().relay_after
    for position, outgoing in enumerate(outgoings):
        row = outgoing.row
        row.id = first_id + position  # The relay then keeps the order of the calls.
        if (delay := _hold_delay(outgoing)) is not None:
            row.state, row.delay = State.HELD, delay
        else:
            row.owner, row.delay = first_id, relay_after
    return monotonic() + relay_after


def _write(connection: Connection, app: Celery, outgoings: Sequence[Outgoing]) -> int | None:
    """Returns the instant of writing, or None if the messages are to go with no row."""
    namespace, lease_ends = conf.namespace(app), _lease(connection, outgoings)
    rows = [outgoing.row for outgoing in outgoings]
    try:
        written_at = transactions.write_before_commit(connection, lifecycle.insert, namespace, rows)
    except transactions.NotWritten as error:
        # SQLite refuses a first write after a stale read, and then the caller wrote nothing.
        if connection.vendor != "sqlite" or "locked" not in str(error):
            template = (
                "A transaction of database %r cannot hold a task's row (%s). Such tasks are sent "
                "after the commit, but a crash can lose them."
            )
            log.once(logging.ERROR, (connection.alias, "row"), template, connection.alias, error)
        for row in rows:
            row.state, row.owner = State.WAITING, None
        return None
    for outgoing in outgoings:
        outgoing.lease_ends, outgoing.row.is_stored = lease_ends, True
    return written_at


def _hold_delay(outgoing: Outgoing) -> float | None:
    if not outgoing.may_be_held or outgoing.row.message.eta is None:
        return None
    message, namespace = outgoing.row.message, conf.namespace(outgoing.app)
    with suppress(Error):  # With the main database down, the broker can hold it.
        return holding.delay_for(message, namespace, Database(timeout=CALL_TIMEOUT))
    return None


def _deliver(database: Database, app: Celery, outgoings: Sequence[Outgoing]) -> None:
    owned = [outgoing.row for outgoing in outgoings if outgoing.row.owner is not None]
    if not owned:
        return
    try:
        OutboxPublisher(
            app,
            publisher.for_callers(app),
            database,
            owned[0].owner or 0,
            outgoings[0].lease_ends or 0,
        ).send(owned)
    except Error as error:
        log.logger.warning(
            "Lost the database just after a commit (%s). A worker will send its tasks, "
            "and may send some a second time.",
            describe(error),
        )


def _held(outgoing: Outgoing) -> bool:
    with suppress(*direct.STORE_ERRORS):  # With the database down, the broker can hold it.
        if outgoing.is_durable and (delay := _hold_delay(outgoing)) is not None:
            direct.store(outgoing.app, [outgoing.row], State.HELD, delay)
            return True
    return False


def _by_app(outgoings: Sequence[Outgoing]) -> list[tuple[Celery, list[Outgoing]]]:
    apps = defaultdict(list)
    for outgoing in outgoings:
        apps[outgoing.app].append(outgoing)
    return list(apps.items())
