"""The threads that see to kept messages. A query on the consumer's loop could freeze the worker.

One stores them in batches. Another ends those that will not run, since errbacks and result backends
can be slow. While either is stuck, a third puts its messages back on their queue.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic, sleep
from typing import Any

from django.db import DataError

from celery_safeguards import endings, signals
from celery_safeguards.db.rows import Row, State
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.utils import log
from celery_safeguards.utils.threads import Background
from celery_safeguards.worker import farewells
from celery_safeguards.worker.acks import Acks
from celery_safeguards.worker.arrival import Arrival, Skip
from celery_safeguards.worker.backlog import STALLED_AFTER, Backlog
from celery_safeguards.worker.capabilities import Capabilities
from celery_safeguards.worker.classify import Verdicts

BATCH = 500
BOUNCES_PER_SECOND = 200
SHORTEST_PAUSE = 0.05
#: A write costs about the same for one message as for dozens.
GATHER_FOR = 0.03
#: At a stop, the seconds for storing what waits, and then for finishing what is in hand.
DRAIN_WITHIN = 2
FINISH_WITHIN = 5

_FLAWS = (DataError, ValueError, TypeError, OverflowError, RecursionError)


class Parker:
    def __init__(
        self,
        consumer: Any,
        acks: Acks,
        capabilities: Callable[[], Capabilities],
        publisher: Publisher,
        on_parked: Callable[[], None],
    ) -> None:
        self._consumer, self._acks = consumer, acks
        self._publisher, self._on_parked = publisher, on_parked
        self._verdicts = Verdicts(consumer.app, capabilities)
        self._last_verdicts = Verdicts(consumer.app, capabilities)
        self._to_store = Backlog(consumer.app, "parking of tasks", self._store)
        self._to_end = Backlog(consumer.app, "ending of tasks", self._end)
        bouncer = Background(consumer.app, "requeueing of tasks", self._bounce)
        self._threads = (self._to_store.thread, self._to_end.thread, bouncer)
        self._is_stopping = False

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def keep(self, arrival: Arrival) -> None:
        # One that comes during a shutdown stays unacked, and the broker takes it back.
        if not self._is_stopping:
            self._acks.hold(arrival)
            (self._to_end if isinstance(arrival.problem, Skip) else self._to_store).add([arrival])

    def stop(self) -> None:
        """Finish what is in hand: a message stored but not acked would run twice."""
        self._is_stopping = True
        deadline = monotonic() + DRAIN_WITHIN
        while self._to_store.waiting and not self._to_store.is_stalled() and monotonic() < deadline:
            sleep(0.01)
        for thread in self._threads:
            thread.stop()
        deadline = monotonic() + FINISH_WITHIN
        for thread in self._threads:
            thread.join(deadline - monotonic())
        self._to_store.close()
        self._to_end.close()

    def _store(self) -> None:
        if len(self._to_store.waiting) < BATCH and self._acks.has_room():
            sleep(GATHER_FOR)
        # Before taking any: while this hangs, the messages can still be bounced.
        self._verdicts.prepare()
        batch = self._to_store.take(BATCH)
        parked, doomed = [], []
        with self._in_hand(self._to_store, batch):
            for arrival, verdict in zip(batch, self._verdicts.judge(batch), strict=True):
                if isinstance(verdict, Row) and verdict.state == State.PARKED:
                    parked.append((arrival, verdict))
                else:
                    doomed.append(arrival)
            self._verdicts.store([row for _, row in parked], self._to_store.secure)
        self._acks.settle(arrival for arrival, _ in parked)
        if doomed:
            self._to_end.add(doomed)
        self._on_parked()
        for arrival, row in parked:
            signals.parked.emit(
                row.message.task,
                task_id=row.message.task_id,
                queue=row.message.queue,
                reason=row.reason,
                requeues=arrival.message.header.requeues or 0,
            )

    def _end(self) -> None:
        if (first := self._to_end.first()) is None:
            return
        endings.require_backend(self._consumer.app, first.message.task)
        for arrival in self._to_end.take(1):
            with self._in_hand(self._to_end, [arrival]):
                verdict = self._last_verdict(arrival)
            if isinstance(verdict, Row) and verdict.state == State.PARKED:
                self._to_store.add([arrival])
                continue
            try:
                farewells.end(self._consumer, arrival, verdict)
            finally:
                self._acks.settle([arrival])

    def _last_verdict(self, arrival: Arrival) -> Row | Skip | Exception:
        if isinstance(arrival.problem, Skip):
            return arrival.problem
        if arrival.flaw:
            return arrival.flaw
        # A worker that can run it may have started while it stood in line.
        self._last_verdicts.prepare()
        [verdict] = self._last_verdicts.judge([arrival])
        if isinstance(verdict, Row) and verdict.state == State.FAILED:
            self._last_verdicts.store([verdict], self._to_end.secure)
        return verdict

    @contextmanager
    def _in_hand(self, backlog: Backlog, batch: list[Arrival]) -> Iterator[None]:
        """After a failure, put the batch back in line, unless it is one message at fault."""
        backlog.lend(batch)
        try:
            yield
            backlog.end_loan()
        except Exception as error:
            backlog.end_loan()
            if len(batch) == 1 and batch[0].is_suspect and isinstance(error, _FLAWS):
                batch[0].flaw = error
                self._to_end.add(batch)
            else:
                for arrival in batch:
                    arrival.is_suspect = True
                backlog.waiting.extendleft(reversed(batch))
            raise

    def _bounce(self) -> float:
        stalled = [backlog for backlog in (self._to_store, self._to_end) if backlog.is_stalled()]
        if not stalled:
            return STALLED_AFTER / 4
        return max(sum(map(self._send_back, stalled)) / BOUNCES_PER_SECOND, SHORTEST_PAUSE)

    def _send_back(self, backlog: Backlog) -> int:
        if self._acks.is_crowded():
            backlog.recall()
        first = backlog.first()
        # A few that are in nobody's way rest here for a while, and do not spin.
        if not first or (monotonic() < first.rests_until and not self._acks.is_crowded()):
            return 0
        log.once(
            logging.WARNING,
            (backlog.name, "stalled"),
            "The %s is held up. Until it moves again, "
            "tasks that this worker cannot run go back on their queue.",
            backlog.name,
        )
        batch: list[Arrival] = []
        staying: list[Arrival] = []
        while len(batch) < BATCH and (more := backlog.take(BATCH - len(batch))):
            for arrival in more:
                (staying if arrival.may_hold_claim() else batch).append(arrival)
        backlog.add(staying)
        if not batch:
            return 0
        sent = set(self._publisher.publish([arrival.message for arrival in batch]).sent)
        self._acks.settle(batch[position] for position in sent)
        backlog.add(arrival for position, arrival in enumerate(batch) if position not in sent)
        return len(sent)
