"""Messages that this worker cannot run, unacked and in line for a thread that may get stuck."""

from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from random import uniform
from threading import Lock
from time import monotonic
from typing import TypeAlias

import kombu

from celery_safeguards.lifecycle import Skipped
from celery_safeguards.message import Message
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.threads import Background
from celery_safeguards.worker.deliveries import Delivery

STALLED_AFTER = 2
ABANDON_WRITE_AFTER = 4
# Redis serves the worker that has waited longest, and each asks anew every second. After a delay of
# fixed length, a bounced message would reach the same worker every time.
BOUNCE_DELAY_RANGE = (1, 2)


class FarOff:
    """It is due later than HOLD_AFTER."""


#: `NotRegistered`, a `DecodeError`, its arguments' `TypeError`, or a reason not to run it now.
Problem: TypeAlias = Exception | Skipped | FarOff


@dataclass(slots=True)
class KeptMessage:
    delivery: kombu.Message
    message: Message
    problem: Problem
    tracked: Delivery | None = None
    #: If it cannot be stored, when it goes back on its queue.
    bounce_at: float = field(default_factory=lambda: monotonic() + uniform(*BOUNCE_DELAY_RANGE))
    #: Whether a write with it has failed, in which case it may be the cause.
    was_in_failed_write: bool = False
    #: Why no database would take it, if so.
    storage_error: Exception | None = None


class WriteAbandoned(Exception):
    def __init__(self) -> None:
        super().__init__("a write took too long, and its messages are the broker's again")


class Backlog:
    """`work` is called on a thread for as long as messages wait, and again after it has raised."""

    def __init__(self, app: App, name: str, work: Callable[[], None]) -> None:
        self.name, self._work = name, work
        self.waiting: deque[KeptMessage] = deque()
        self.thread = Background(app, name, self._run_once)
        self._trying_since: float | None = None
        self._write_lock = Lock()
        self._being_written: list[KeptMessage] = []
        self._write_began = 0.0
        self._is_write_abandoned = self._is_closed = False

    def add(self, messages: Iterable[KeptMessage]) -> None:
        self.waiting.extend(messages)
        self.thread.wake()

    def put_back(self, batch: list[KeptMessage]) -> None:
        self.waiting.extendleft(reversed(batch))

    def first(self) -> KeptMessage | None:
        with suppress(IndexError):
            return self.waiting[0]
        return None

    def take(self, limit: int) -> list[KeptMessage]:
        """The next batch. A message from a failed write ends it, and so is soon tried alone."""
        batch: list[KeptMessage] = []
        with suppress(IndexError):
            while len(batch) < limit and not (batch and batch[-1].was_in_failed_write):
                batch.append(self.waiting.popleft())
        return batch

    def take_any(self, limit: int) -> list[KeptMessage]:
        batch: list[KeptMessage] = []
        while len(batch) < limit and (more := self.take(limit - len(batch))):
            batch += more
        return batch

    def begin_write(self, batch: list[KeptMessage]) -> None:
        """Until `end_write`, another thread may take the batch away with `abandon_hung_write`."""
        with self._write_lock:
            self._being_written, self._write_began = batch, monotonic()
            self._is_write_abandoned = False

    def end_write(self) -> None:
        with self._write_lock:
            self._being_written = []
            if self._is_write_abandoned:
                raise WriteAbandoned

    def before_commit(self) -> None:
        """Raise if the batch is no longer ours: stored and also requeued, it would run twice."""
        self.end_write()
        if self._is_closed:
            raise WriteAbandoned

    def abandon_hung_write(self) -> None:
        with self._write_lock:
            if self._being_written and monotonic() - self._write_began > ABANDON_WRITE_AFTER:
                self.put_back(self._being_written)
                self._being_written, self._is_write_abandoned = [], True

    def close(self) -> None:
        """The worker can no longer ack, so nothing more may be committed."""
        self._is_closed = True

    def is_stalled(self) -> bool:
        since = self._trying_since
        return since is not None and monotonic() - since > STALLED_AFTER

    def _run_once(self) -> float | None:
        if not self.waiting and self._trying_since is None:
            return None
        self._trying_since = self._trying_since or monotonic()
        self._work()
        self._trying_since = None
        return 0
