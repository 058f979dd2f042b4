"""The relay: it sends one database's rows as they fall due."""

from collections import defaultdict
from time import monotonic, time

from celery import Celery

from celery_safeguards import conf, endings, lifecycle
from celery_safeguards.db import connections, schema
from celery_safeguards.db.rows import RawRow, Row, random_id
from celery_safeguards.message import accepted_content
from celery_safeguards.relay.outbox import LEASE, RelayPublisher, back_off
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe

POLL_EVERY = 1
SHORTEST_PAUSE = 0.05
LOOK_FOR_TABLES_EVERY = 30
LOOK_FOR_ORPHANS_EVERY = 600
ORPHANED_AFTER = 300


class Relay:
    def __init__(
        self, app: Celery, alias: str, publisher: Publisher, returns: Publisher | None = None
    ) -> None:
        """`returns` is for the messages that a worker has parked."""
        self._app, self._publisher, self._returns = app, publisher, returns or publisher
        self._namespace = conf.namespace(app)
        self._database = connections.Database(alias, background=True)
        self._next_orphan_report = 0.0

    def turn(self) -> float:
        """Send one batch, if any is due. Returns the seconds until it is worth looking again."""
        if self._database.alias == conf.settings().database:
            self._database.run(schema.require)
        elif not self._database.run(schema.is_ready):
            return LOOK_FOR_TABLES_EVERY
        self._report_orphans()
        if self._publisher.outage or self._returns.outage:
            return POLL_EVERY / 4
        due_in = self._database.run(lifecycle.seconds_until_due, self._namespace)
        if due_in is None:
            return POLL_EVERY
        if due_in > 0:
            return min(max(due_in, SHORTEST_PAUSE), POLL_EVERY)
        self._send_batch()
        return 0

    def _send_batch(self) -> None:
        owner, lease_ends = random_id(), monotonic() + LEASE
        claimed = self._database.run(lifecycle.claim_due, self._namespace, owner, LEASE)
        live: dict[Publisher, list[Row]] = defaultdict(list)
        expired: list[Row] = []
        for raw in claimed:
            if row := self._read(raw, owner):
                publisher = self._publisher if row.message.header.kept_at is None else self._returns
                (expired if row.message.has_expired() else live[publisher]).append(row)
        for publisher, rows in live.items():
            RelayPublisher(self._app, publisher, self._database, owner, lease_ends).send(rows)
        self._end_expired(expired, owner)

    def _read(self, raw: RawRow, owner: int) -> Row | None:
        try:
            row = raw.read()
            # The broker counts this time to live from now, not from the call.
            if row.message.expires is not None and "expiration" in row.message.properties:
                whole = int(row.message.properties["expiration"])
                left = min(int((row.message.expires - time()) * 1000), whole)
                row.message.properties["expiration"] = str(max(left, 1))
        except Exception as error:
            # The kind of error alone: its text may quote the message.
            reason = f"could not be read ({describe(error).partition(':')[0]})"
            delay = back_off(raw.attempts)
            self._database.run(lifecycle.postpone, [raw.id], owner, reason, delay)
            if delay is None:
                endings.fail(self._app, raw.request(), RuntimeError(f"The task {reason}."), reason)
            else:
                log.will_retry(raw.task, reason)
            return None
        return row

    def _end_expired(self, rows: list[Row], owner: int) -> None:
        accept = accepted_content(self._app, pickle=True) if rows else ()
        for row in rows:
            endings.require_backend(self._app, row.message.task)
            # Ending is slow, and twice would count a chord's member twice.
            if self._database.run(lifecycle.renew, [row.id], owner, LEASE):
                request = row.message.request(accept)
                endings.skip(self._app, request, "expired", "it expired before it could run")
                self._database.run(lifecycle.delete, [row.id])

    def _report_orphans(self) -> None:
        if monotonic() < self._next_orphan_report:
            return
        orphans = self._database.run(lifecycle.overdue_elsewhere, self._namespace, ORPHANED_AFTER)
        self._next_orphan_report = monotonic() + LOOK_FOR_ORPHANS_EVERY
        for namespace, count in orphans:
            log.logger.warning(
                "Nobody is sending %d overdue tasks of namespace %r; this relay's is %r. "
                "Start a worker of that app, or `manage.py safeguards relay` with that NAMESPACE.",
                count,
                namespace,
                self._namespace,
            )
