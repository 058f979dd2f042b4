"""A worker's heartbeat, and its call for the parked tasks that it can run."""

from collections.abc import Callable
from time import monotonic

from celery_safeguards import lifecycle
from celery_safeguards.db import connections, heartbeats, rows, schema, starts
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
        on_release: Callable[[], None],
    ) -> None:
        self._environment, self._namespace = environment, environment.namespace
        self._hostname, self._origin = hostname, ""
        self._read_capabilities, self._on_release = capabilities, on_release
        self._database = connections.Database(background=True)
        self._capabilities: Capabilities | None = None
        self._id = random_id()
        self._steps = 0
        self._next_beat = self._next_tidy = 0.0

    def step(self) -> float:
        if (capabilities := self._read_capabilities()) is not self._capabilities:
            self._database.run(schema.require)
            self.leave()
            self._capabilities, self._id = capabilities, random_id()
            self._steps = self._next_beat = 0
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
            # After a gap, others took us for dead and parked what we can run.
            if monotonic() - self._next_beat > heartbeats.BEAT_EVERY:
                self._steps = 0
            self._next_beat = monotonic() + heartbeats.BEAT_EVERY
        # Steps 0, 1, 2, 4, 8 and so on: a worker that has not yet seen us may be parking more.
        if self._steps & (self._steps - 1) == 0:
            self._release(capabilities)
        self._steps += 1
        if monotonic() >= self._next_tidy:
            self._database.run(heartbeats.forget_dead)
            if not self._database.run(starts.expire):
                self._next_tidy = monotonic() + TIDY_EVERY
        return 1

    def _release(self, capabilities: Capabilities) -> None:
        parked = self._database.run(rows.parked_calls, self._namespace)
        runnable = [call for call in parked if capabilities.can_run(*call)]
        for origin in self._environment.own_origins(self._database) if runnable else ():
            for call in runnable:
                self._database.run(lifecycle.release_parked, self._namespace, origin, call)
                self._on_release()

    def leave(self) -> None:
        if self._capabilities is not None:
            self._database.run(heartbeats.leave, self._id)
