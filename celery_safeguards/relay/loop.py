"""The relay: it sends one database's rows as they fall due."""

import logging
from collections import defaultdict
from itertools import product
from time import monotonic, time

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import connections, rows, schema
from celery_safeguards.db.rows import Row, State, random_id
from celery_safeguards.lifecycle import EXPIRED, LEASE, REVOKED_BY_ID, Failure
from celery_safeguards.message import Message
from celery_safeguards.relay.outbox import OutboxPublisher, Role
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.parked import ParkedThrottle
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.relay.unread import UnreadQueues
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import App

POLL_EVERY = 1
MIN_PAUSE = 0.05
LOOK_FOR_TABLES_EVERY = 30
LOOK_FOR_ORPHANS_EVERY = 600
ORPHANED_AFTER = 300
CHECK_CLOCK_EVERY = 10
NO_BODY = "it was lost, and its message was too large to keep. Call the task again"


class Relay:
    def __init__(
        self,
        app: App,
        alias: str,
        publisher: Publisher,
        for_parked: Publisher | None = None,
        *,
        is_in_worker: bool = False,
    ) -> None:
        self._app, self._publisher, self._for_parked = app, publisher, for_parked or publisher
        self._namespace, self._is_in_worker = conf.namespace(app), is_in_worker
        self._environment = Environment(app, publisher, background=True)
        self._database = connections.Database(alias, background=True)
        self._throttle = ParkedThrottle(self._environment, self._database, self._for_parked)
        self._unread = UnreadQueues(app, self._for_parked)
        self._next_orphan_report = self._next_clock_check = 0.0

    def step(self) -> float:
        """Send one batch, if any is due. Returns the seconds until it is worth looking again."""
        if is_main := self._database.alias == conf.settings().database:
            self._database.run(schema.require)
        elif not self._database.run(schema.is_ready):
            return LOOK_FOR_TABLES_EVERY
        self._report_orphans()
        self._watch_clock()
        if self._publisher.outage or self._for_parked.outage:
            return POLL_EVERY / 4
        if is_main:
            self._unread.note_if_due()
        self._throttle.follow_up()
        due_in, origins = self._first_due()
        if due_in > 0:
            return min(max(due_in, MIN_PAUSE), POLL_EVERY)
        if self._publisher.markers.is_synced:
            self._send_batch(origins)
        else:  # The rows may be for another broker at this address. The next step can tell.
            self._publisher.require_markers()
        return 0

    def _first_due(self) -> tuple[float, list[str]]:
        """The seconds until the first of our rows is due, and the origins that soon have one."""
        self._database.run(self._environment.origin)  # Tells the broker of this database.
        soon: dict[str, float] = {}
        for origin, due_in in self._database.run(rows.origins, self._namespace).items():
            if due_in is None or due_in >= POLL_EVERY:
                continue
            if is_ours := self._environment.owns(self._database, origin):
                soon[origin] = due_in
            elif is_ours is False and due_in < -ORPHANED_AFTER:
                template = (
                    "Leaving overdue tasks in database %r that are for another broker or "
                    "database. See `manage.py safeguards status`."
                )
                alias = self._database.alias
                log.once(logging.WARNING, (alias, origin), template, alias)
        self._publisher.sync_markers(wait=0)
        return min(soon.values(), default=POLL_EVERY), list(soon)

    def _send_batch(self, origins: list[str]) -> None:
        owner, lease_ends = random_id(), monotonic() + LEASE

        def through(publisher: Publisher) -> OutboxPublisher:
            role = Role.WORKERS_RELAY if self._is_in_worker else Role.DEDICATED_RELAY
            return OutboxPublisher(self._app, publisher, self._database, owner, lease_ends, role)

        live: dict[Publisher, list[Row]] = defaultdict(list)
        damaged, expired, revoked, bodiless = [], [], [], []
        for row in self._database.run(lifecycle.lease_due, self._namespace, origins, owner):
            row.damage = row.damage or _shorten_time_to_live(row.message)
            if row.damage:
                damaged.append(row)
            elif row.message.has_expired():
                expired.append(row)
            elif row.is_revoked:
                revoked.append(row)
            elif row.is_tracked and not row.message.body:
                bodiless.append(row)
            else:
                was_parked = row.message.header.kept_at is not None
                live[self._for_parked if was_parked else self._publisher].append(row)
        for publisher, its_own in live.items():
            if admitted := self._throttle.admit(its_own, owner):
                through(publisher).send(admitted)
        for row in damaged:
            through(self._publisher).postpone_or_fail([row], f"could not be read ({row.damage})")
        through(self._publisher).finalize(expired, EXPIRED)
        through(self._publisher).finalize(revoked, REVOKED_BY_ID)
        through(self._publisher).finalize(bodiless, Failure(RuntimeError(NO_BODY), NO_BODY))

    def leave_wake_ups(self) -> None:
        """Send one held task of each queue early. An autoscaler sees queues, and not the table."""
        if not self._database.run(schema.is_ready):
            return
        queues = self._database.run(rows.queues_with, self._namespace, State.HELD)
        if origins := queues and self._environment.own_origins(self._database):
            for origin, queue in product(origins, queues):
                self._database.run(lifecycle.hasten, self._namespace, origin, queue)
            self._send_batch(origins)

    def _watch_clock(self) -> None:
        if monotonic() < self._next_clock_check:
            return
        settings = conf.settings()
        longest = max(LEASE, settings.relay_after, settings.requeue_delay) + CHECK_CLOCK_EVERY
        if self._database.run(lifecycle.cap_waits, self._namespace, longest):
            template = "The clock of database %r was set back. Its waiting tasks are sent soon."
            log.once(
                logging.WARNING, (self._database.alias, "clock"), template, self._database.alias
            )
        else:
            self._next_clock_check = monotonic() + CHECK_CLOCK_EVERY

    def _report_orphans(self) -> None:
        if monotonic() < self._next_orphan_report:
            return
        orphans = self._database.run(rows.overdue_elsewhere, self._namespace, ORPHANED_AFTER)
        self._next_orphan_report = monotonic() + LOOK_FOR_ORPHANS_EVERY
        for namespace, count in orphans:
            log.logger.warning(
                "Nobody is sending %d overdue tasks of namespace %r; this relay's is %r. "
                "Start a worker of that app, or `manage.py safeguards relay` with that NAMESPACE.",
                count,
                namespace,
                self._namespace,
            )


def _shorten_time_to_live(message: Message) -> str | None:
    """The broker counts it from now, not from the call. Returns the kind of error, if any."""
    try:
        if message.expires is not None and "expiration" in message.properties:
            left = int((message.expires - time()) * 1000)
            whole = int(message.properties["expiration"])
            message.properties["expiration"] = str(max(min(left, whole), 1))
    except (TypeError, ValueError, OverflowError) as error:
        return type(error).__name__
    return None
