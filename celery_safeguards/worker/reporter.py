"""The thread that tells one database what a worker holds, and how its tasks have ended."""

import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from time import monotonic, sleep

from django.db import DataError
from django.db.models import Q

from celery_safeguards import lifecycle
from celery_safeguards.claim import RELEASED, Claim, Ending
from celery_safeguards.db import observations, rows, schema, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Holder, State, random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.lifecycle import EXPIRED, REVOKED_BY_ID
from celery_safeguards.models import StoredMessage
from celery_safeguards.relay import records
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.threads import Background
from celery_safeguards.utils.timestamps import span
from celery_safeguards.worker.deliveries import Deliveries, Delivery

#: Seconds between two batches. If the worker is killed, those endings are unknown.
GATHER_FOR = 0.02
#: A message that starts within this many seconds is never recorded as held.
HELD_AFTER = 0.25
RECONCILE_EVERY = 10
#: Seconds for which a claim that seemed to have failed may still arrive in the database.
LATE_CLAIMS_WITHIN = 600
MAX_UNWRITTEN = 100_000
FORGOTTEN = "the database has no record of how it ended, perhaps after a restart"


class Reporter:
    def __init__(
        self,
        app: App,
        alias: str,
        worker: int,
        environment: Environment,
        deliveries: Deliveries,
        on_change: Callable[[], None],
        is_amqp: bool,
    ) -> None:
        """`on_change` is called when a row needs a relay, or a rescue."""
        self._app, self._worker = app, worker
        self._database = Database(alias, background=True)
        self._environment, self._namespace = environment, environment.namespace
        self._deliveries, self._on_change, self._is_amqp = deliveries, on_change, is_amqp
        self._endings: deque[tuple[Claim, Ending]] = deque()
        self._received: deque[tuple[float, Delivery]] = deque()
        #: Each with the rows that the worker has let go of, their new holder, and their queues.
        self._dropped: deque[tuple[list[int], int, Sequence[str]]] = deque()
        self._released_at: dict[int, float] = {}
        self._unclaimed: set[int] = set()
        self._next_reconciling = 0.0
        self._is_finishing = self._has_tables = False
        self.thread = Background(app, f"reporting to database {alias!r}", self.step, max_back_off=1)

    def add_receipt(self, delivery: Delivery) -> None:
        self._received.append((monotonic() + HELD_AFTER, delivery))
        if len(self._received) == 1:
            self.thread.wake()

    def add_ending(self, claim: Claim, ending: Ending) -> None:
        if len(self._endings) >= MAX_UNWRITTEN:
            log.once(logging.ERROR, "endings", "Too many tasks have ended with no record of it.")
            return
        if ending.state in (State.SUCCEEDED, State.PASSED):  # In an outage these add up.
            claim.message.body = b""
        self._endings.append((claim, ending))
        self.thread.wake()

    def add_dropped(self, claims: Sequence[Claim], holder: int, cut_from: Sequence[str]) -> None:
        """`cut_from` has the queues of a connection that was lost."""
        self._dropped.append(([_token(claim) for claim in claims], holder, cut_from))
        self.thread.wake()

    def unwritten(self) -> set[int]:
        return {_token(claim) for claim, _ in self._endings.copy()}

    def finish(self) -> None:
        """Reconcile once more: a row that names a worker that has left would wait for minutes."""
        self._is_finishing = True
        self.thread.wake()

    @property
    def is_done(self) -> bool:
        return not (self._endings or self._dropped or self._is_finishing)

    def step(self) -> float:
        held = self._take_held()  # First, or an outage would keep every message in memory.
        self._has_tables = self._has_tables or self._database.run(schema.is_ready)
        if not self._has_tables:
            self._endings.clear()
            self._dropped.clear()
            self._is_finishing = False
            return RECONCILE_EVERY
        for tokens in sql.chunks(held):
            self._database.run(lifecycle.hold, tokens, self._worker)
        if self._dropped:
            self._database.run(self._let_go, *self._dropped[0])
            self._dropped.popleft()
            self._on_change()
        if self._endings:
            self._write_endings()
        is_last = self._is_finishing and not (self._endings or self._dropped)
        if is_last or monotonic() >= self._next_reconciling:
            self._database.run(self._reconcile)
            self._next_reconciling = monotonic() + RECONCILE_EVERY
        if is_last:
            self._is_finishing = False
        if not self.is_done:
            return 0
        return (
            max(self._received[0][0] - monotonic(), GATHER_FOR)
            if self._received
            else RECONCILE_EVERY
        )

    def _take_held(self) -> list[int]:
        held, now = [], monotonic()
        while self._received and self._received[0][0] <= now:
            if (delivery := self._received.popleft()[1]).is_held and not delivery.is_accepted:
                held.append(_token(delivery.claim))
        return held

    def _write_endings(self) -> None:
        batch = list(islice(self._endings.copy(), sql.BATCH_ROWS))
        self._database.run(self._write, batch)
        for claim, ending in batch:
            # Only with the claim, as another copy may have run.
            if claim.was_skipped_by_celery and claim.row_id is not None:
                skip = EXPIRED if ending.reason == EXPIRED.reason else REVOKED_BY_ID
                request = claim.message.request(self._app, data_only=False)
                lifecycle.finish_skip(self._app, request, skip)
        for _ in batch:
            self._endings.popleft()
        if any(ending.state not in State.ENDED for _, ending in batch):
            self._on_change()
        if len(batch) < sql.BATCH_ROWS:
            sleep(GATHER_FOR)

    def _write(self, connection: Connection, batch: Sequence[tuple[Claim, Ending]]) -> None:
        # First, or a task whose try has ended would have no row that says it is pending.
        next_tries = [((self._app, row), at) for claim, _ in batch for row, at in claim.next_tries]
        records.of(self._database.alias).write_rows(connection, next_tries)
        alike: dict[tuple[Ending, bool], list[Claim]] = defaultdict(list)
        for claim, ending in batch:
            alike[ending, claim.is_hidden].append(claim)
        for (ending, is_hidden), claims in alike.items():
            report = partial(lifecycle.report, connection, ending=ending, is_hidden=is_hidden)
            if ending == RELEASED:
                self._released_at.update({claim.id: monotonic() for claim in claims})
            # One may have no claim: it ran while the database was away, or ended outside the pool,
            # or the database has restarted and forgotten.
            is_done = report(_by_row(claims)) or ending.state == State.QUEUED
            if not is_done and (late := [each for each in claims if self._claim(connection, each)]):
                report(_by_row(late))

    def _claim(self, connection: Connection, claim: Claim) -> bool:
        try:
            return self._environment.claim(connection, claim)
        except (DataError, TypeError, ValueError) as error:  # It must not hold up the others.
            log.unexpected("the record of a task", error)
            return False

    def _let_go(
        self, connection: Connection, ids: list[int], holder: int, cut_from: Sequence[str]
    ) -> None:
        for some in sql.chunks(ids):
            if holder != Holder.NOBODY:  # The latest are not on record as held.
                lifecycle.hold(connection, some, self._worker)
            lifecycle.let_go(connection, some, self._worker, holder)
        for queue in cut_from:
            if self._is_amqp:  # The broker may go on counting the lost consumer.
                observations.note_cut(connection, self._namespace, queue)
            else:  # One more message may have been popped.
                now = sql.clock(connection)
                observations.note_fault(connection, self._namespace, queue, random_id(), now, 1)

    def _reconcile(self, connection: Connection) -> None:
        """Make the rows that name this worker agree with what it has."""
        queued = rows.with_worker(connection, self._namespace, State.QUEUED, self._worker)
        running = rows.with_worker(connection, self._namespace, State.RUNNING, self._worker)
        alias, now = self._database.alias, monotonic()
        held = [each for each in self._deliveries.held() if each.claim.alias == alias]
        unstarted = {_token(each.claim) for each in held if not each.is_accepted}
        for ids in sql.chunks(unstarted - queued.keys()):
            lifecycle.hold(connection, ids, self._worker)
        if not self._dropped:
            for ids in sql.chunks(queued.keys() - {_token(each.claim) for each in held}):
                lifecycle.let_go(connection, ids, self._worker, Holder.NOBODY)
        known = {each.claim.id for each in (*held, *self._deliveries.in_pool())}
        known.update(claim.id for claim, _ in self._endings.copy())
        # At two looks in a row, since the pool may be about to claim it, or to drop it as a copy.
        unclaimed = {each.claim.id: each for each in held if each.is_accepted}
        unclaimed = {key: unclaimed[key] for key in unclaimed.keys() - running.values()}
        for key in unclaimed.keys() & self._unclaimed:
            if not _has_moved_on(connection, unclaimed[key]):
                self._claim(connection, unclaimed[key].claim)
        self._unclaimed = set(unclaimed)
        for row_id, claim in running.items():
            if claim is None or claim in known:
                continue
            if claim in self._released_at:
                lifecycle.unclaim(connection, {row_id: claim}, Holder.NOBODY)
            else:
                lifecycle.abandon(connection, {row_id: claim}, FORGOTTEN, in_doubt=True)
            self._on_change()
        self._released_at = {
            claim: at for claim, at in self._released_at.items() if now - at < LATE_CLAIMS_WITHIN
        }


def _has_moved_on(connection: Connection, delivery: Delivery) -> bool:
    """The pool may have ended or paused it. While the broker is away, nobody reads its answer."""
    since = sql.clock(connection) - span(monotonic() - delivery.pooled_at)
    row = StoredMessage.objects.using(connection.alias).filter(id=_token(delivery.claim))
    return row.filter(Q(ended_at__gte=since) | Q(paused_at__gte=since)).exists()


def _by_row(claims: Sequence[Claim]) -> dict[int, int]:
    return {claim.row_id or _token(claim): claim.id for claim in claims}


def _token(claim: Claim) -> int:
    return claim.message.header.token or 0
