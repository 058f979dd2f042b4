"""Unacked messages in line for a thread, which may get stuck on a server."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from threading import Lock
from time import monotonic

from celery import Celery

from celery_safeguards.utils.threads import Background
from celery_safeguards.worker.arrival import Arrival

STALLED_AFTER = 2
RECALL_AFTER = 4


class Recalled(Exception):
    def __init__(self) -> None:
        super().__init__("a write took too long, and its messages are the broker's again")


class Backlog:
    """`work` is called for as long as messages wait, and again after it has raised."""

    def __init__(self, app: Celery, name: str, work: Callable[[], None]) -> None:
        self.name, self._work = name, work
        self.waiting: deque[Arrival] = deque()
        self.thread = Background(app, name, self._turn)
        self._trying_since: float | None = None
        self._lending = Lock()
        self._lent: list[Arrival] = []
        self._lent_at = 0.0
        self._is_recalled = self._is_closed = False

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

    def lend(self, batch: list[Arrival]) -> None:
        """Note the batch that is being written. Until `end_loan`, it can be recalled."""
        with self._lending:
            self._lent, self._lent_at, self._is_recalled = batch, monotonic(), False

    def end_loan(self) -> None:
        with self._lending:
            self._lent = []
            if self._is_recalled:
                raise Recalled

    def secure(self) -> None:
        """Call before a commit. A message both stored and left to the broker would run twice."""
        self.end_loan()
        if self._is_closed:
            raise Recalled

    def recall(self) -> None:
        """Put back in line a batch whose write hangs."""
        with self._lending:
            if self._lent and monotonic() - self._lent_at > RECALL_AFTER:
                self.waiting.extendleft(reversed(self._lent))
                self._lent, self._is_recalled = [], True

    def close(self) -> None:
        """The worker can no longer ack, so nothing more may be committed."""
        self._is_closed = True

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
