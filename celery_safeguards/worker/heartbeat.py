"""A worker's heartbeat, which says what it can run."""

from collections.abc import Callable
from math import inf
from time import monotonic

from celery_safeguards.db import connections, heartbeats, schema, starts
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.rows import random_id
from celery_safeguards.relay.ownership import Environment

TIDY_EVERY = 300


class Heartbeat:
    def __init__(
        self,
        environment: Environment,
        hostname: str,
        capabilities: Callable[[], Capabilities],
        on_arrival: Callable[[], None],
    ) -> None:
        """`on_arrival` is called when the others can newly see what this worker can run."""
        self._environment, self._namespace = environment, environment.namespace
        self._hostname, self._origin = hostname, ""
        self._read_capabilities, self._on_arrival = capabilities, on_arrival
        self._database = connections.Database(background=True)
        self._capabilities: Capabilities | None = None
        self._id = random_id()
        self._former: list[int] = []
        self._next_beat = self._next_tidy = 0.0

    def step(self) -> float:
        if (capabilities := self._read_capabilities()) is not self._capabilities:
            self._database.run(schema.require)
            if self._capabilities is not None:
                self._former.append(self._id)
            self._capabilities, self._id = capabilities, random_id()
            self._next_beat = -inf
        origin = self._database.run(self._environment.origin)
        if monotonic() >= self._next_beat or origin != self._origin:
            self._database.run(
                heartbeats.beat,
                self._id,
                self._namespace,
                origin,
                self._hostname,
                capabilities.dump(),
            )
            self._origin = origin
            self._forget_former()  # Only now, or the others would for a moment see no worker.
            # After a gap, others took us for dead and parked what we can run.
            if monotonic() - self._next_beat > heartbeats.BEAT_EVERY:
                self._on_arrival()
            self._next_beat = monotonic() + heartbeats.BEAT_EVERY
        if monotonic() >= self._next_tidy:
            self._database.run(heartbeats.forget_dead)
            if not self._database.run(starts.expire):
                self._next_tidy = monotonic() + TIDY_EVERY
        return 1

    def leave(self) -> None:
        if self._capabilities is not None:
            self._database.run(heartbeats.leave, self._id)
        self._forget_former()

    def _forget_former(self) -> None:
        while self._former:
            self._database.run(heartbeats.leave, self._former[-1])
            self._former.pop()
