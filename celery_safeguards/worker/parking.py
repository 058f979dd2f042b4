"""The threads that see to kept messages. A query on the consumer's loop could freeze the worker.

One parks them in batches. Another ends those that will not run, since errbacks and result backends
can be slow. While either is stuck, a third bounces its messages: it puts them back on their queue.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from time import monotonic, sleep
from typing import TypeGuard

from django.db import DataError

from celery_safeguards import backends, lifecycle, signals
from celery_safeguards.claim import Claim, Ending
from celery_safeguards.db import connections, sql
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.rows import Row, State, derived_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.lifecycle import DUPLICATE, Skipped
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import Consumer
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.threads import Background
from celery_safeguards.worker.acks import Acks
from celery_safeguards.worker.backlog import STALLED_AFTER, Backlog, KeptMessage
from celery_safeguards.worker.classify import Classifier
from celery_safeguards.worker.deliveries import Deliveries
from celery_safeguards.worker.finalize import finalize

BATCH = 500
BOUNCES_PER_SECOND = 200
MIN_BOUNCE_PAUSE = 0.05
#: A write costs about the same for one message as for dozens.
GATHER_FOR = 0.03
#: At a stop, the seconds for storing what waits, and then for finishing what is in hand.
DRAIN_WITHIN = 2
FINISH_WITHIN = 5

#: Errors that a message's content can cause, unlike those of an outage.
_CONTENT_ERRORS = (DataError, ValueError, TypeError, OverflowError, RecursionError)


class Parker:
    def __init__(
        self,
        consumer: Consumer,
        acks: Acks,
        capabilities: Callable[[], Capabilities],
        environment: Environment,
        publisher: Publisher,
        on_parked: Callable[[], None],
        deliveries: Deliveries,
    ) -> None:
        self._deliveries = deliveries
        self._consumer, self._acks, self._environment = consumer, acks, environment
        self._publisher, self._on_parked = publisher, on_parked
        self._park_classifier = Classifier(environment, capabilities)
        self._end_classifier = Classifier(environment, capabilities)
        self._to_park = Backlog(consumer.app, "parking of tasks", self._park_batch)
        self._to_end = Backlog(consumer.app, "ending of tasks", self._end_one)
        bouncer = Background(consumer.app, "requeueing of tasks", self._bounce_stalled)
        self._threads = (self._to_park.thread, self._to_end.thread, bouncer)
        self._is_stopping = False

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def keep(self, kept: KeptMessage) -> None:
        # One that comes during a shutdown stays unacked, and the broker takes it back.
        if not self._is_stopping:
            self._acks.hold(kept.delivery)
            (self._to_end if isinstance(kept.problem, Skipped) else self._to_park).add([kept])

    def can_store(self) -> bool:
        return not self._to_park.is_stalled()

    def stop(self) -> None:
        """Finish what is in hand: a message stored but not acked would run twice."""
        self._is_stopping = True
        deadline = monotonic() + DRAIN_WITHIN
        while self._to_park.waiting and not self._to_park.is_stalled() and monotonic() < deadline:
            sleep(0.01)
        for thread in self._threads:
            thread.stop()
        deadline = monotonic() + FINISH_WITHIN
        for thread in self._threads:
            thread.join(deadline - monotonic())
        self._to_park.close()
        self._to_end.close()

    def _park_batch(self) -> None:
        """Store and ack the messages that may wait, and pass the others on to be ended."""
        if len(self._to_park.waiting) < BATCH and self._acks.has_room():
            sleep(GATHER_FOR)
        # Before taking any: while this hangs, the messages can still be bounced.
        self._park_classifier.refresh()
        batch = self._to_park.take(BATCH)
        with self._writing(self._to_park, batch):
            outcomes = list(zip(batch, self._park_classifier.classify(batch), strict=True))
            parked = [(kept, outcome) for kept, outcome in outcomes if _is_parked(outcome)]
            copies = self._store(parked, self._to_park)
        self._ack([kept for kept, _ in parked])
        if others := [kept for kept, outcome in outcomes if not _is_parked(outcome)]:
            self._to_end.add(others)
        self._on_parked()
        for kept, row in parked:
            if id(kept) in copies:
                finalize(self._consumer, kept, DUPLICATE)
            elif row.state == State.PARKED:
                _announce_parked(kept, row)
            elif row.state == State.PAUSED:
                about = {"task_id": row.message.task_id, "queue": row.message.queue}
                signals.suspended.emit(row.message.task, reason=row.reason, **about)

    def _end_one(self) -> None:
        """Skip or fail the next message, unless it can be parked after all."""
        if (first := self._to_end.first()) is None:
            return
        backends.require(self._consumer.app, first.message.task)
        for kept in self._to_end.take(1):  # It may have been bounced meanwhile.
            with self._writing(self._to_end, [kept]):
                outcome = self._final_outcome(kept)
            if _is_parked(outcome):
                self._to_park.add([kept])
                return
            try:
                finalize(self._consumer, kept, outcome)
            finally:
                self._ack([kept], _ending(outcome))

    def _ack(self, batch: Sequence[KeptMessage], ending: Ending | None = None) -> None:
        for kept in batch:
            if kept.tracked:
                self._deliveries.end(kept.tracked, ending)
        self._acks.ack_soon(kept.delivery for kept in batch)

    def _final_outcome(self, kept: KeptMessage) -> Row | Skipped | Exception:
        """Classify a message once more, and store its row if it has failed."""
        if isinstance(kept.problem, Skipped):
            return self._unless_copy(kept, kept.problem)
        if kept.storage_error:
            return kept.storage_error
        # A worker that can run it may have started while it stood in line.
        self._end_classifier.refresh()
        [outcome] = self._end_classifier.classify([kept])
        if isinstance(outcome, Skipped):
            return self._unless_copy(kept, outcome)
        if outcome.state == State.FAILED and self._store([(kept, outcome)], self._to_end):
            return DUPLICATE
        return outcome

    def _unless_copy(self, kept: KeptMessage, skip: Skipped) -> Skipped:
        """A first copy needs no database now, and is recorded later."""
        if kept.tracked and (claim := kept.tracked.claim).may_be_copy:
            database = connections.Database(claim.alias, background=True)
            return skip if database.run(self._environment.claim, claim) else DUPLICATE
        return skip

    def _store(self, outcomes: Sequence[tuple[KeptMessage, Row]], backlog: Backlog) -> set[int]:
        """Returns the `id` of each message that is a copy of a task that has started."""
        tracked, copies = defaultdict(list), set()
        for kept, row in outcomes:
            if kept.tracked:
                tracked[kept.tracked.claim.alias].append((kept, kept.tracked.claim, row))
        for alias, its_own in tracked.items():
            copies |= connections.Database(alias, background=True).run(self._keep_all, its_own)
        if untracked := [row for kept, row in outcomes if not kept.tracked]:
            connections.Database(background=True).run(
                self._environment.store, untracked, backlog.before_commit
            )
        return copies

    def _keep_all(
        self, connection: Connection, batch: Sequence[tuple[KeptMessage, Claim, Row]]
    ) -> set[int]:
        namespace, origin, copies = (
            self._environment.namespace,
            self._environment.origin(connection),
            set(),
        )
        with sql.transaction(connection):
            for kept, claim, row in batch:
                header = row.message.header
                if row.state == State.FAILED:  # After a crash, its redelivery has to end the task.
                    claim = replace(claim, id=derived_id(header.token, header.patient_since))
                if not lifecycle.keep(connection, namespace, origin, claim, row):
                    copies.add(id(kept))
        return copies

    @contextmanager
    def _writing(self, backlog: Backlog, batch: list[KeptMessage]) -> Iterator[None]:
        """After a failure, put the batch back in line, unless it is one message at fault."""
        backlog.begin_write(batch)
        try:
            yield
            backlog.end_write()
        except Exception as error:
            backlog.end_write()
            has_failed_alone = len(batch) == 1 and batch[0].was_in_failed_write
            if has_failed_alone and isinstance(error, _CONTENT_ERRORS):
                batch[0].storage_error = error
                self._to_end.add(batch)
            else:
                for kept in batch:
                    kept.was_in_failed_write = True
                backlog.put_back(batch)
            raise

    def _bounce_stalled(self) -> float:
        stalled = [backlog for backlog in (self._to_park, self._to_end) if backlog.is_stalled()]
        if not stalled:
            return STALLED_AFTER / 4
        return max(sum(map(self._bounce, stalled)) / BOUNCES_PER_SECOND, MIN_BOUNCE_PAUSE)

    def _bounce(self, backlog: Backlog) -> int:
        """Put one batch at the back of its queue. Returns how many messages went."""
        if self._acks.is_crowded():
            backlog.abandon_hung_write()
        first = backlog.first()
        # A few that are in nobody's way wait here for a while, and do not spin.
        if not first or (monotonic() < first.bounce_at and not self._acks.is_crowded()):
            return 0
        log.once(
            logging.WARNING,
            (backlog.name, "stalled"),
            "The %s is held up. Until it moves again, "
            "tasks that this worker cannot run go back on their queue.",
            backlog.name,
        )
        if not (batch := backlog.take_any(BATCH)):
            return 0
        sent = set(self._publisher.publish([kept.message for kept in batch]).sent)
        self._ack([batch[position] for position in sent])
        backlog.add(kept for position, kept in enumerate(batch) if position not in sent)
        return len(sent)


def _is_parked(outcome: Row | Skipped | Exception) -> TypeGuard[Row]:
    return isinstance(outcome, Row) and outcome.state != State.FAILED


def _ending(outcome: Row | Skipped | Exception) -> Ending | None:
    """None if its row is as it should be already."""
    if isinstance(outcome, Row) or outcome == DUPLICATE:
        return None
    if isinstance(outcome, Skipped):
        return Ending(State.REVOKED, printable(outcome.reason, 2000))
    return Ending(State.ERRORED, "no worker could run it, and it could not be stored")


def _announce_parked(kept: KeptMessage, row: Row) -> None:
    signals.parked.emit(
        row.message.task,
        task_id=row.message.task_id,
        queue=row.message.queue,
        reason=row.reason,
        requeues=kept.message.header.requeues or 0,
    )
