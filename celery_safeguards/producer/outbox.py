"""A finished message on its way out: written just before the commit, published just after."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from time import monotonic, perf_counter

import kombu
from celery import states
from django.db import Error

from celery_safeguards import conf, lifecycle
from celery_safeguards.compat.celery import polls_for_chords
from celery_safeguards.compat.recorder import needs_subscription
from celery_safeguards.db import schema, sql, transactions
from celery_safeguards.db.connections import Database
from celery_safeguards.db.hooks import Call
from celery_safeguards.db.rows import Row, State, fits, random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Message
from celery_safeguards.producer import beat, direct, holding, results
from celery_safeguards.producer.plans import Plan, read_stamp
from celery_safeguards.producer.subscriptions import subscribed
from celery_safeguards.relay import publisher
from celery_safeguards.relay.outbox import OutboxPublisher
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.protocols import App, Result
from celery_safeguards.utils.text import describe, printable


class PendingMessage(Call):
    #: Set once its row is written: when the relays may take it, on the monotonic clock.
    lease_ends: float | None = None
    #: What a rollback has to see to.
    release_lock: Callable[[], None] | None = None
    is_in_chord = False

    def __init__(
        self,
        app: App,
        message: Message,
        result: Result,
        plan: Plan,
        elsewhere: kombu.Connection | None,
    ) -> None:
        super().__init__(message.task_id, message.header)
        self.app = app
        #: The caller's own choice of broker, which no relay would know.
        self.elsewhere = elsewhere
        self.is_durable = elsewhere is None and plan.policy is not None and plan.policy.durable
        self.needs_stamp, self.may_be_held = plan.needs_stamp, plan.may_be_held
        self.later_scopes, self.is_tracked = plan.later_scopes, plan.is_tracked
        #: Where its row goes if no transaction takes it. A retry's is beside its last try's.
        self.alias = conf.known_alias(plan.header.database)
        self.result = weakref.ref(result)
        # Encoded now, so that a header that cannot be stored fails its own call and no other.
        try:
            envelope = message.envelope()
        except (TypeError, ValueError):
            message.drop_stray_options()
            envelope = message.envelope()
        self.row = Row(0, State.WAITING, message, envelope, is_stored=False)

    def number(self, row_id: int, alias: str) -> None:
        """Give it the id of its row, which every copy of a tracked message then carries."""
        self.row.id = row_id
        if self.is_tracked:
            self.header.token = row_id
            self.header.database = None if alias == conf.settings().database else alias
            if self.header.once is not None:
                self.header.once = row_id

    def drop(self) -> None:
        if (result := self.result()) is not None:
            results.mark_rolled_back(result)
            results.remove_from_children(result)
        if self.release_lock:
            self.release_lock()
        if self.is_in_chord and polls_for_chords(self.app.backend):  # It would never stop.
            self.app.backend.store_result(self.task_id, results.rolled_back(), states.REVOKED)

    @classmethod
    def before_commit(cls, connection: Connection, hooks: Sequence["PendingMessage"]) -> None:
        is_main = connection.alias == conf.settings().database
        durable = [each for each in hooks if each.is_durable and _fits(connection, each.row)]
        if durable and not _can_store(connection):
            durable = []
        # Stamped while the caller holds its row locks, so that the last to commit wins.
        if not is_main and any(pending.needs_stamp for pending in hooks):
            _stamp(hooks, read_stamp())
        for app, its_own in _by_app(durable):
            if (written_at := _write(connection, app, its_own)) and is_main:
                _stamp(hooks, written_at)
        if any(pending.needs_stamp and pending.header.stamp is None for pending in hooks):
            _stamp(hooks, sql.clock(connection))

    @classmethod
    def after_commit(cls, alias: str, hooks: Sequence["PendingMessage"]) -> None:
        for app, its_own in _by_app([each for each in hooks if each.lease_ends is not None]):
            with _subscribed(app, its_own):
                _deliver(Database(alias, outlives_rollback=True), app, its_own)
        if rowless := [pending for pending in hooks if pending.lease_ends is None]:
            send_now(rowless)


def _subscribed(app: App, messages: Sequence[PendingMessage]) -> AbstractContextManager[None]:
    held_by_caller = [each.result() for each in messages if each.row.state != State.HELD]
    listeners = [each for each in held_by_caller if each is not None and needs_subscription(each)]
    return subscribed(listeners, publisher.for_callers(app))


def send_now(messages: Sequence[PendingMessage], lent: kombu.Connection | None = None) -> None:
    """Publish messages that have no row. What the broker does not take gets one at once."""
    with ExitStack() as stack:  # One that fails does not stop the others.
        for app, its_own in _by_app(messages):
            stack.enter_context(_subscribed(app, its_own))
        for app, its_own in _by_app([each for each in messages if each.elsewhere is None]):
            first_id = beat.id_of_tick(app, [pending.row for pending in its_own]) or random_id()
            by_alias = defaultdict(list)
            for position, pending in enumerate(its_own):
                pending.number(first_id + position, pending.alias)
                if not _held(pending):
                    by_alias[pending.alias].append(pending.row)
            for alias, rows in by_alias.items():
                stack.callback(direct.DirectPublisher(app, alias).send, rows, lent)
        for pending in reversed(messages):
            if pending.elsewhere:
                stack.callback(
                    direct.publish_elsewhere, pending.app, pending.elsewhere, pending.row.message
                )


def _can_store(connection: Connection) -> bool:
    if schema.is_ready(connection):
        return True
    if connection.alias == conf.settings().database:
        template = "%s Until then, tasks are sent after the commit, but a crash can lose them."
        problem = schema.NotMigrated(connection.alias, schema.find(connection) is not None)
        log.once(logging.ERROR, "migrate", template, problem)
    else:
        template = (
            "Database %r takes no celery_safeguards rows, so a crash just after its commits can "
            "lose tasks. If it is not a replica, run `manage.py migrate --database %s`."
        )
        log.once(logging.ERROR, connection.alias, template, connection.alias, connection.alias)
    return False


def _fits(connection: Connection, row: Row) -> bool:
    if fits(connection, row):
        return True
    template = (
        "A %s task is too big for the database's max_allowed_packet. It is sent after the commit, "
        "but a crash can lose it."
    )
    log.once(logging.ERROR, ("too big", row.message.task), template, printable(row.message.task))
    return False


def _stamp(messages: Sequence[PendingMessage], stamp: int) -> None:
    for pending in messages:
        if pending.header.stamp is None:
            pending.header.stamp = stamp


def _lease(connection: Connection, messages: Sequence[PendingMessage]) -> float:
    """Make the rows ours, or held. Returns when relays may take ours, on the monotonic clock."""
    first_id, relay_after = random_id(), conf.settings().relay_after
    for position, pending in enumerate(messages):
        row = pending.row
        row.called_ago = perf_counter() - pending.made_at
        # In sequence, so that a relay keeps the order of the calls.
        pending.number(first_id + position, connection.alias)
        if (delay := _hold_delay(pending)) is not None:
            row.state, row.delay = State.HELD, delay
        else:
            row.owner, row.delay = first_id, relay_after
    return monotonic() + relay_after


def _write(connection: Connection, app: App, messages: Sequence[PendingMessage]) -> int | None:
    """Returns the instant of writing, or None if the messages are to go with no row."""
    environment = Environment(app)
    environment.announce(connection)
    origin, namespace = environment.origin(connection), environment.namespace
    lease_ends = _lease(connection, messages)
    rows = [pending.row for pending in messages]
    try:
        written_at = transactions.write_before_commit(
            connection, lifecycle.insert, namespace, origin, rows
        )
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
    for pending in messages:
        pending.lease_ends, pending.row.is_stored = lease_ends, True
    return written_at


def _hold_delay(pending: PendingMessage) -> float | None:
    if not pending.may_be_held or pending.row.message.eta is None:
        return None
    with suppress(Error):  # With the main database down, the broker can hold it.
        return holding.delay_for(pending.app, pending.row.message)
    return None


def _deliver(database: Database, app: App, messages: Sequence[PendingMessage]) -> None:
    owned = [pending.row for pending in messages if pending.row.owner is not None]
    if not owned:
        return
    try:
        OutboxPublisher(
            app,
            publisher.for_callers(app),
            database,
            owned[0].owner or 0,
            messages[0].lease_ends or 0,
        ).send(owned)
    except Error as error:
        log.logger.warning(
            "Lost the database just after a commit (%s). A worker will send its tasks, "
            "and may send some a second time.",
            describe(error),
        )


def _held(pending: PendingMessage) -> bool:
    try:
        if pending.is_durable and (delay := _hold_delay(pending)) is not None:
            direct.store(pending.app, pending.alias, [pending.row], State.HELD, delay)
            return True
    except direct.STORE_ERRORS as error:  # With the database down, the broker can hold it.
        raise_if_interrupt(error)
    return False


def _by_app(messages: Sequence[PendingMessage]) -> list[tuple[App, list[PendingMessage]]]:
    apps = defaultdict(list)
    for pending in messages:
        apps[pending.app].append(pending)
    return list(apps.items())
