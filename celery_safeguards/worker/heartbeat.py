"""A worker's heartbeat, and its call for the parked tasks that it can run."""

from collections.abc import Callable
from time import monotonic

from celery_safeguards import lifecycle
from celery_safeguards.db import connections, heartbeats, schema, starts
from celery_safeguards.db.rows import random_id
from celery_safeguards.worker.capabilities import Capabilities

TIDY_EVERY = 300


class Heartbeat:
    def __init__(
        self,
        namespace: str,
        hostname: str,
        capabilities: Callable[[], Capabilities],
        on_release: Callable[[], None],
    ) -> None:
        self._namespace, self._hostname = namespace, hostname
        self._current_abilities, self._on_release = capabilities, on_release
        self._database = connections.Database(background=True)
        self._capabilities: Capabilities | None = None
        self._id = random_id()
        self._turns = 0
        self._next_beat = self._next_tidy = 0.0

    def turn(self) -> float:
        if (capabilities := self._current_abilities()) is not self._capabilities:
            self._database.run(schema.require)
            self.leave()
            self._capabilities, self._id, self._turns, self._next_beat = (
                capabilities,
                random_id(),
                0,
                0,
            )
        if monotonic() >= self._next_beat:
            self._database.run(
                heartbeats.beat, self._id, self._namespace, self._hostname, capabilities.dump()
            )
            # After a gap, others took us for dead and parked what we can run.
            if monotonic() - self._next_beat > heartbeats.BEAT_EVERY:
                self._turns = 0
            self._next_beat = monotonic() + heartbeats.BEAT_EVERY
        # Turns 0, 1, 2, 4, 8 and so on: a worker that has not yet seen us may be parking more.
        if self._turns & (self._turns - 1) == 0:
            self._release(capabilities)
        self._turns += 1
        if monotonic() >= self._next_tidy:
            self._database.run(heartbeats.forget_dead)
            if not self._database.run(starts.expire):
                self._next_tidy = monotonic() + TIDY_EVERY
        return 1

    def _release(self, capabilities: Capabilities) -> None:
        for task, queue, shape in self._database.run(lifecycle.parked_kinds, self._namespace):
            if capabilities.can_run(task, queue, shape):
                self._database.run(lifecycle.release_parked, self._namespace, (task, queue, shape))
                self._on_release()

    def leave(self) -> None:
        if self._capabilities is not None:
            self._database.run(heartbeats.leave, self._id)
