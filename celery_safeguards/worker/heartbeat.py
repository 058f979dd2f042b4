"""A worker's heartbeat, and its call for the parked tasks that it can run."""

import logging
from collections.abc import Callable
from time import monotonic

from celery_safeguards import lifecycle
from celery_safeguards.db import connections, heartbeats, revocations, rows, schema, sql, starts
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.rows import random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils import log
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span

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
        self._clock_was_right_at: float | None = None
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
            self._database.run(self._watch_clock)
            self._database.run(self._environment.note_other_brokers)
        # Steps 0, 1, 2, 4, 8 and so on: a worker that has not yet seen us may be parking more.
        if self._steps & (self._steps - 1) == 0:
            self._release(capabilities)
        self._steps += 1
        if monotonic() >= self._next_tidy:
            self._database.run(heartbeats.forget_dead)
            if not self._database.run(starts.expire):
                self._next_tidy = monotonic() + TIDY_EVERY
        return 1

    def _watch_clock(self, connection: Connection) -> None:
        """Move back a cutoff that is ahead of the clock, before the clock gets there.

        It would then cover the tasks that were created since the clock was set back.
        """
        if not (found := revocations.ahead_of_clock(connection, self._namespace)):
            self._clock_was_right_at = monotonic()
            return
        now, right_at = sql.clock(connection), self._clock_was_right_at
        before_step = 0 if right_at is None else now - span(monotonic() - right_at)
        template = "The database's clock was set back. Revoke again: %s."
        log.once(logging.ERROR, "clock set back", template, printable(repr([*dict(found)]), 1000))
        for scope, ahead in found:
            if ahead - now < span(heartbeats.ALIVE_FOR):
                revocations.set_back(connection, self._namespace, scope, ahead, before_step)

    def _release(self, capabilities: Capabilities) -> None:
        parked = self._database.run(rows.parked_calls, self._namespace)
        runnable = [call for call in parked if capabilities.can_run(*call)]
        for origin in self._database.run(self._environment.own_origins) if runnable else ():
            for call in runnable:
                self._database.run(lifecycle.release_parked, self._namespace, origin, call)
                self._on_release()

    def leave(self) -> None:
        if self._capabilities is not None:
            self._database.run(heartbeats.leave, self._id)
