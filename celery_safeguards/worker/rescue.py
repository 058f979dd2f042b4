"""What becomes of the tasks, in one database, whose worker or pool process has gone."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from time import monotonic

from celery import states
from celery.exceptions import WorkerLostError
from django.db import Error

from celery_safeguards import backends, conf, lifecycle, signals
from celery_safeguards.compat.celery import polls_for_chords
from celery_safeguards.contrib import locks
from celery_safeguards.db import observations, rows, schema, sql, workers
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import READ_COLUMNS, Holder, IfLost, Row, State, random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.db.workers import Record
from celery_safeguards.lifecycle import Failure
from celery_safeguards.models import StoredMessage
from celery_safeguards.policy import backend_of, task_sent_as
from celery_safeguards.relay.ownership import Environment, Origin
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.relay.transport import Transport
from celery_safeguards.utils import log, threads
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.timestamps import END_OF_TIME, span
from celery_safeguards.worker.deaths import WATCHERS, Watch
from celery_safeguards.worker.finalize import call_failure_handlers
from celery_safeguards.worker.tries import with_next_try

LOOK_EVERY, LOOK_SELDOM = 2, 30
SEARCH_EVERY = 30

_ENDED_AS = {
    states.SUCCESS: State.SUCCEEDED,
    states.FAILURE: State.ERRORED,
    states.REVOKED: State.REVOKED,
}


class Rescue:
    def __init__(
        self,
        app: App,
        alias: str,
        watch: Watch,
        environment: Environment,
        publisher: Publisher,
        on_change: Callable[[], None],
        is_in_worker: bool,
        on_lost: Callable[[], None],
    ) -> None:
        """`on_change` is called when a row is due, and `on_lost` when `end_lost` has work."""
        self._on_lost = on_lost
        self._app, self._watch, self._publisher = app, watch, publisher
        self._environment, self._namespace = environment, environment.namespace
        self._database, self._main = Database(alias, background=True), Database(background=True)
        self._on_change, self._is_in_worker = on_change, is_in_worker
        self._seen_to: set[tuple[int, int | None]] = set()
        self._next_search = 0.0

    def step(self) -> float:
        if not self._database.run(schema.is_ready):
            return LOOK_SELDOM
        dead = {(each.id, each.died_at): each for each in self._watch.records if each.died_at}
        self._seen_to &= dead.keys()
        for death in dead.keys() - self._seen_to:
            self._database.run(self._abandon_all, dead[death])
            self._seen_to.add(death)
            self._on_change()
        self.restart_lost()
        if self._watch.rank == 0 and monotonic() >= self._next_search:
            self._find_unwatched()
            self._next_search = monotonic() + SEARCH_EVERY
        return LOOK_EVERY if self._watch.rank < WATCHERS else LOOK_SELDOM

    def restart_lost(self) -> None:
        try:
            for task in self._ours(State.RUNNING, Holder.DEAD):
                self._settle(task) if _may_restart(task) else self._on_lost()
        finally:
            for holder in (Holder.DEAD, Holder.DISCONNECTED):
                self._bring_back(self._ours(State.QUEUED, holder), holder)

    def end_lost(self) -> None:
        """For a thread of its own, since an errback may be slow."""
        if not self._database.run(schema.is_ready):
            return
        for task in self._ours(State.RUNNING, Holder.DEAD):
            if not _may_restart(task):
                self._settle(task)

    def _abandon_all(self, connection: Connection, dead: Record) -> None:
        # If it gave no beat since the database restarted, it may have done more than that says.
        restarted_at = observations.restarted_at(connection)
        in_doubt = dead.seen_at < restarted_at
        facts, reason = dead.facts, f"its worker, {dead.hostname or 'with no record'}, died"
        running = rows.with_worker(connection, self._namespace, State.RUNNING, dead.id)
        self._note_faults(connection, dead, list(running))
        for task in (task for ids in sql.chunks(running) for task in _outlines(connection, ids)):
            lifecycle.abandon(
                connection,
                {task.id: running[task.id] or 0},
                reason,
                is_restart=not facts.is_stopping,
                in_doubt=in_doubt and (task.started_at or 0) < restarted_at,
            )
        # Where we cannot see what it left unacked, its messages need copies.
        can_restore = facts.unacked_key == conf.unacked_key(self._app) != ""
        holder = Holder.DEAD if can_restore else Holder.DISCONNECTED
        for ids in sql.chunks(rows.with_worker(connection, self._namespace, State.QUEUED, dead.id)):
            lifecycle.let_go(connection, ids, dead.id, Holder.NOBODY if in_doubt else holder)

    def _note_faults(self, connection: Connection, dead: Record, running: Sequence[int]) -> None:
        """It may have taken one message with it unseen, and more of those sent while it worked."""
        facts, broker = dead.facts, self._publisher.transport_class
        unseen = broker.max_lost_unseen(max(facts.concurrency - len(running), 0), facts.prefetch)
        died_by = min(dead.died_at or 0, dead.seen_at + span(workers.BEAT_EVERY + 2))
        starts = [task.started_at or 0 for task in _outlines(connection, running[: sql.BATCH_ROWS])]
        if not broker.shows_presence:  # Nor does it show what it had prefetched.
            starts.append(died_by)
        for queue in facts.queues:
            last_end = rows.succeeded_at(connection, self._namespace, queue, last=True) or 0
            worked_until = min(max([last_end, *starts]), died_by)
            for at, amount in ((died_by, min(unseen, 1)), (worked_until - 1, unseen - 1)):
                event = (dead.id, dead.died_at, at == died_by)
                observations.note_fault(connection, self._namespace, queue, event, at, amount)

    def _find_unwatched(self) -> None:
        """A claim may arrive after its worker's death. One with no record is never found dead."""
        known = {record.id for record in self._watch.records}
        with_rows = self._database.run(rows.workers_with_rows, self._namespace)
        self._seen_to = {death for death in self._seen_to if death[0] not in with_rows}
        for worker, origin in with_rows.items():
            if worker not in known and self._environment.owns(self._database, origin):
                ours = self._main.run(self._environment.origin)
                self._main.run(workers.register, worker, self._namespace, ours)

    def _ours(self, state: str, holder: int) -> list[StoredMessage]:
        ids = self._database.run(rows.with_worker, self._namespace, state, holder)
        found = [row for some in sql.chunks(ids) for row in self._database.run(_outlines, some)]
        origins = {
            o for o in {r.origin for r in found} if self._environment.owns(self._database, o)
        }
        return sorted((r for r in found if r.origin in origins), key=lambda r: (r.created_at, r.id))

    def _settle(self, task: StoredMessage) -> None:
        """A row changes only once its task has ended, so that after a crash this is repeated."""
        backends.require(self._app, task.task)
        claims, run = {task.id: task.claim or 0}, self._database.run
        keep_lease = partial(run, lifecycle.lease_abandoned, claims, random_id())
        if not keep_lease():
            return
        row = run(_whole, task.id)
        is_hidden = bool(row.message.header.hidden)
        state = self._how_it_ended(task)
        if state and not self._may_owe_its_chord(task, row, state):
            run(lifecycle.end, claims, state, f"{task.reason} after it had ended", is_hidden)
        elif task.in_doubt or run(_began_in_another_database, task):
            reason = f"{task.reason}. The database may have forgotten its end, so it may have run"
            self._fail(row, claims, reason, in_doubt=True, may_start=True)
        elif state and not _may_restart(task):
            reason = f"{task.reason} just after it had ended, so its chord may still wait for it"
            self._fail(row, claims, reason, in_doubt=True)
        elif not _may_restart(task):
            reason = f"{task.reason}, so its outcome is unknown"
            if task.if_lost == IfLost.RESTART:
                reason = (
                    f"{task.reason}, and it has had all {task.restarts - 1} of its MAX_RESTARTS"
                )
            with _keeping(keep_lease):
                self._end_task(row, task.if_lost, reason)
            self._fail(row, claims, reason)
        elif run(lifecycle.unclaim, claims, Holder.DEAD):
            label = log.label(task.task, task.task_id)
            log.logger.warning("Starting task %s again: %s.", label, task.reason)
            self._on_change()

    def _how_it_ended(self, task: StoredMessage) -> str | None:
        """Its state, if it got as far as a next try or a result."""
        if with_next_try(self._database, [task]):
            return State.PASSED
        databases = [self._database, self._main]
        result = backends.result_of(self._app, task.task, task.task_id)
        # After a replay or a requeue, or for an id that was sent twice, it may be an earlier run's.
        may_be_old = task.ended_at or any(each.run(_has_namesake, task) for each in databases)
        if may_be_old and (result.stored_at or 0) < (task.started_at or 0):
            return None
        # A step's result is also stored when an earlier step fails, which may have been replayed.
        skew = span(backends.CLOCK_SKEW) if result.state == states.SUCCESS else 0
        if (result.stored_at or END_OF_TIME) < task.created_at - skew:
            return None
        return None if result.is_worker_lost else _ENDED_AS.get(result.state)

    def _may_owe_its_chord(self, task: StoredMessage, row: Row, state: str) -> bool:
        """Celery stores the result first. We cannot answer for it, as that might count twice."""
        if state == State.PASSED or task.if_lost == IfLost.RECORD:
            return False
        request = row.message.request(self._app, data_only=not self._is_in_worker)
        return bool(request.chord) and not polls_for_chords(backend_of(self._app, task.task))

    def _end_task(self, row: Row, if_lost: str, reason: str) -> None:
        request = row.message.request(self._app, data_only=not self._is_in_worker)
        task = task_sent_as(self._app, request.task)
        if if_lost == IfLost.RECORD:  # Celery has done all but this.
            with lifecycle.logging_errors(request, "release the lock"):
                locks.release(task, request, has_begun=True)
            return
        error = WorkerLostError(f"The task was lost: {reason}.")
        lifecycle.finalize(self._app, request, Failure(error, None))
        if task and request.args is not None:
            call_failure_handlers(task, request, error)

    def _fail(self, row: Row, claims: dict[int, int], reason: str, **doubt: bool) -> None:
        if self._database.run(lifecycle.fail_abandoned, claims, reason, **doubt):
            message = row.message
            signals.given_up.emit(
                message.task, task_id=message.task_id, queue=message.queue, reason=reason
            )

    def _bring_back(self, dropped: Sequence[StoredMessage], holder: int) -> None:
        """Let the broker deliver them again. Where it will not, send copies, if those are safe."""
        by_queue = defaultdict(list)
        for row in dropped:
            by_queue[row.queue].append(row)
        for queue, its_own in by_queue.items():
            history = self._database.run(observations.history, self._namespace, queue)
            ours = [row for row in its_own if not history.may_be_shared(row.aged_from or 0)]
            # After a lost connection, it may be back already, and another consumer's.
            restorable = {row.id for row in (its_own if holder == Holder.DEAD else ours)}
            restored = self._publisher.ask(partial(_restore, restorable))
            lost = (row for row in ours if row.id not in restored)
            for ids in sql.chunks(row.id for row in lost if self._has_not_run(row, holder)):
                self._database.run(lifecycle.resend, ids, holder, END_OF_TIME)
                self._on_change()
            for ids in sql.chunks(row.id for row in its_own):
                self._database.run(lifecycle.let_go, ids, holder, Holder.NOBODY)

    def _has_not_run(self, row: StoredMessage, holder: int) -> bool:
        """A worker that was cut off from the database may have run it, and the audit can tell."""
        if row.ended_at:  # This is a restart.
            return True
        if holder == Holder.DEAD and self._publisher.transport_class.shows_presence:
            return False  # It would still be unacked.
        result = backends.result_of(self._app, row.task, row.task_id)
        return result.state not in states.READY_STATES


def _restore(tokens: set[int], transport: Transport) -> set[int]:
    return set(transport.restore(tokens))


def _may_restart(task: StoredMessage) -> bool:
    return task.if_lost == IfLost.RESTART and task.restarts <= conf.settings().max_restarts


@contextmanager
def _keeping(renew_lease: Callable[[], object]) -> Iterator[None]:
    is_done = threading.Event()

    def keep() -> None:
        while not is_done.wait(lifecycle.LEASE / 3):
            with suppress(Error):
                renew_lease()

    if threads.are_available():
        threads.Job(keep).start()
    try:
        yield
    finally:
        is_done.set()


def _outlines(connection: Connection, ids: Sequence[int]) -> list[StoredMessage]:
    return list(
        StoredMessage.objects.using(connection.alias).filter(id__in=ids).defer("envelope", "body")
    )


def _whole(connection: Connection, row_id: int) -> Row:
    return Row.load(
        StoredMessage.objects.using(connection.alias).values_list(*READ_COLUMNS).get(id=row_id)
    )


def _began_in_another_database(connection: Connection, task: StoredMessage) -> bool:
    has_moved = Origin.load(task.origin).database != schema.require(connection).identity
    return has_moved and (task.started_at or 0) < observations.known_since(connection)


def _has_namesake(connection: Connection, task: StoredMessage) -> bool:
    same_id = StoredMessage.objects.using(connection.alias).filter(task_id=task.task_id)
    return same_id.exclude(id=task.id).exclude(state=State.PASSED).exists()
