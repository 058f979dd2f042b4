"""A worker's heartbeat, and its call for the parked tasks that it can run."""

from collections.abc import Callable
from time import monotonic

from celery_safeguards.requeue.abilities import Abilities
from celery_safeguards.store import connections, heartbeats, messages, schema, starts
from celery_safeguards.store.rows import random_id

TIDY_EVERY = 300


class Presence:
    def __init__(
        self,
        namespace: str,
        hostname: str,
        abilities: Callable[[], Abilities],
        on_release: Callable[[], None],
    ) -> None:
        self._namespace, self._hostname = namespace, hostname
        self._current_abilities, self._on_release = abilities, on_release
        self._database = connections.pool()
        self._abilities: Abilities | None = None
        self._id = random_id()
        self._turns = 0
        self._next_beat = self._next_tidy = 0.0

    def turn(self) -> float:
        if (abilities := self._current_abilities()) is not self._abilities:
            self._database.run(schema.require)
            self.leave()
            self._abilities, self._id, self._turns, self._next_beat = abilities, random_id(), 0, 0
        if monotonic() >= self._next_beat:
            self._database.run(
                heartbeats.beat, self._id, self._namespace, self._hostname, abilities.dump()
            )
            # After a gap, others took us for dead and parked what we can run.
            if monotonic() - self._next_beat > heartbeats.BEAT_EVERY:
                self._turns = 0
            self._next_beat = monotonic() + heartbeats.BEAT_EVERY
        # Turns 0, 1, 2, 4, 8 and so on: a worker that has not yet seen us may be parking more.
        if self._turns & (self._turns - 1) == 0:
            self._release(abilities)
        self._turns += 1
        if monotonic() >= self._next_tidy:
            self._database.run(heartbeats.forget_dead)
            if not self._database.run(starts.expire):
                self._next_tidy = monotonic() + TIDY_EVERY
        return 1

    def _release(self, abilities: Abilities) -> None:
        for task, queue, shape in self._database.run(messages.parked_kinds, self._namespace):
            if abilities.can_run(task, queue, shape):
                self._database.run(messages.release_parked, self._namespace, (task, queue, shape))
                self._on_release()

    def leave(self) -> None:
        if self._abilities is not None:
            self._database.run(heartbeats.leave, self._id)
