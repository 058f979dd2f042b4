"""The threads that a worker, or a dedicated relay, keeps running."""

from collections.abc import Callable
from time import monotonic

from celery import Celery
from django.db import connections

from celery_safeguards import conf
from celery_safeguards.background import Background
from celery_safeguards.broker import publisher
from celery_safeguards.presence import Presence
from celery_safeguards.relay import Relay
from celery_safeguards.requeue.abilities import Abilities
from celery_safeguards.store import schema
from celery_safeguards.sweep.recovery import Recovery

#: Seconds that a shutdown waits for work in hand, if the database or the broker hangs.
STOP_WITHIN = 5


class Services:
    def __init__(self, app: Celery, hostname: str, abilities: Callable[[], Abilities]) -> None:
        self.publisher = publisher.for_background(app)
        self.returns = publisher.for_returns(app, self.publisher)
        # A thread for each database, so that one that hangs holds up no other.
        self._relays = [
            Background(
                app,
                f"relay of database {alias!r}",
                Relay(app, alias, self.publisher, self.returns).turn,
            )
            for alias in connections
            if schema.may_hold_rows(connections[alias])
        ]
        presence = Presence(conf.namespace(app), hostname, abilities, self.wake_relays)
        self._threads = [
            *self._relays,
            Background(app, "heartbeat", presence.turn, presence.leave),
            Background(app, "recovery of sweeps", Recovery(app).turn),
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wake_relays(self) -> None:
        for relay in self._relays:
            relay.wake()

    def stop(self) -> None:
        deadline = monotonic() + STOP_WITHIN
        for thread in self._threads:
            thread.stop()
        for thread in self._threads:
            thread.join(deadline - monotonic())
        self.publisher.close()
        self.returns.close()
