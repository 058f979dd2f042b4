"""Unacked messages in line for a thread, which may get stuck on a server."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from time import monotonic

from celery import Celery

from celery_safeguards.background import Background
from celery_safeguards.requeue.arrival import Arrival

STALLED_AFTER = 2


class Backlog:
    """`work` is called for as long as messages wait, and again after it has raised."""

    def __init__(self, app: Celery, name: str, work: Callable[[], None]) -> None:
        self.name, self._work = name, work
        self.waiting: deque[Arrival] = deque()
        self.thread = Background(app, name, self._turn)
        self._trying_since: float | None = None

    def add(self, arrivals: Iterable[Arrival]) -> None:
        self.waiting.extend(arrivals)
        self.thread.wake()

    def take(self, most: int) -> list[Arrival]:
        """The next batch. A suspect ends its batch, so that it is soon tried alone."""
        batch: list[Arrival] = []
        with suppress(IndexError):
            while len(batch) < most and not (batch and batch[-1].is_suspect):
                batch.append(self.waiting.popleft())
        return batch

    def first(self) -> Arrival | None:
        with suppress(IndexError):
            return self.waiting[0]
        return None

    def is_stalled(self) -> bool:
        since = self._trying_since
        return since is not None and monotonic() - since > STALLED_AFTER

    def _turn(self) -> float | None:
        if not self.waiting and self._trying_since is None:
            return None
        self._trying_since = self._trying_since or monotonic()
        self._work()
        self._trying_since = None
        return 0
