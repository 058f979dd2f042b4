"""The threads that store kept messages. A query on the consumer's loop could freeze the worker."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from celery_safeguards import log
from celery_safeguards.background import Background
from celery_safeguards.broker.publisher import Publisher
from celery_safeguards.requeue.acks import Acks
from celery_safeguards.requeue.intake import Arrival
from celery_safeguards.requeue.verdicts import Verdicts

BATCH = 500
STALLED_AFTER = 1
BOUNCES_PER_SECOND = 200
STOP_WITHIN = 5


class Parker:
    def __init__(
        self, consumer: Any, acks: Acks, publisher: Publisher, on_parked: Callable[[], None]
    ) -> None:
        self._acks, self._publisher, self._on_parked = acks, publisher, on_parked
        self._verdicts = Verdicts(consumer)
        self._waiting: deque[Arrival] = deque()
        self._trying_since: float | None = None
        self._is_stopping = False
        self._writer = Background(consumer.app, "parking of tasks", self._write)
        self._bouncer = Background(consumer.app, "requeueing of tasks", self._bounce)

    def start(self) -> None:
        self._writer.start()
        self._bouncer.start()

    def keep(self, arrival: Arrival) -> None:
        # One that comes during a shutdown stays unacked, and the broker takes it back.
        if not self._is_stopping:
            self._acks.hold(arrival)
            self._waiting.append(arrival)
            self._writer.wake()

    def stop(self) -> None:
        """Finish what can be finished: a message stored but not acked would run twice."""
        self._is_stopping = True
        deadline = monotonic() + STOP_WITHIN
        while self._waiting and not self._is_stalled() and monotonic() < deadline:
            sleep(0.01)
        self._waiting.clear()
        for thread in (self._writer, self._bouncer):
            thread.stop()
            thread.join(deadline - monotonic())

    def _is_stalled(self) -> bool:
        since = self._trying_since
        return since is not None and monotonic() - since > STALLED_AFTER

    def _take(self) -> list[Arrival]:
        batch: list[Arrival] = []
        with suppress(IndexError):
            while len(batch) < BATCH and not (batch and batch[-1].is_suspect):
                batch.append(self._waiting.popleft())
        return batch

    def _write(self) -> float | None:
        if not self._waiting and self._trying_since is None:
            return None
        self._trying_since = self._trying_since or monotonic()
        # Before taking any: while this hangs, the messages can still be bounced.
        self._verdicts.prepare()
        batch = self._take()
        try:
            self._verdicts.carry_out(batch)
        except Exception:
            for arrival in batch:
                arrival.is_suspect = True
            self._waiting.extendleft(reversed(batch))
            raise
        self._trying_since = None
        self._acks.settle(batch)
        self._on_parked()
        return 0

    def _bounce(self) -> float:
        """With no database to keep them in, put messages at the back of their queue."""
        if not self._is_stalled():
            return STALLED_AFTER / 2
        batch: list[Arrival] = []
        while len(batch) < BATCH and (more := self._take()):
            batch += more
        if batch:
            log.once(
                logging.WARNING,
                self,
                "The database is not taking the tasks that this worker cannot run. "
                "They go back on their queue until it does.",
            )
            sent = set(self._publisher.publish([arrival.message for arrival in batch]).sent)
            self._acks.settle(batch[position] for position in sent)
            self._waiting.extend(arrival for at, arrival in enumerate(batch) if at not in sent)
        return max(len(batch) / BOUNCES_PER_SECOND, 0.05)
