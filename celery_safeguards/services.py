"""The threads that a worker, or a dedicated relay, keeps running."""

from collections.abc import Callable
from functools import partial
from time import monotonic

from django.db import connections

from celery_safeguards import conf
from celery_safeguards.db import schema
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.relay import publisher
from celery_safeguards.relay.loop import Relay
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation.sweep import recovery
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.threads import MAX_BACK_OFF, Background
from celery_safeguards.worker.heartbeat import Heartbeat

#: Seconds that a shutdown waits for work in hand, if the database or the broker hangs.
STOP_WITHIN = 5


class Services:
    def __init__(
        self, app: App, hostname: str, capabilities: Callable[[], Capabilities], *, is_worker: bool
    ) -> None:
        self.publisher = self.returns = publisher.for_background(app.connection_for_write())
        # A parked message goes back to the broker that workers read.
        if publisher.address_of(for_read := app.connection_for_read()) != self.publisher.address:
            self.returns = publisher.for_background(for_read)
        self.publisher.markers.make_due()  # After a reconnect, the broker may be empty.
        self.environment = Environment(app, self.publisher, background=True)
        publishers = self.publisher, self.returns
        # A thread for each database, so that one that hangs holds up no other.
        self._relays = [
            Background(
                app,
                f"relay of database {alias!r}",
                partial(self._relay, Relay(app, alias, *publishers, is_in_worker=is_worker)),
                max_back_off=MAX_BACK_OFF if alias == conf.settings().database else 60,
            )
            for alias in connections
            if schema.may_hold_rows(connections[alias])
        ]
        heartbeat = Heartbeat(self.environment, hostname, capabilities, self.wake_relays)
        self._recovery = recovery.Recovery(app)
        self._threads = [
            *self._relays,
            Background(app, "heartbeat", heartbeat.step, heartbeat.leave),
        ]

    def _relay(self, relay: Relay) -> float:
        self._recovery.look()
        return relay.step()

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wake_relays(self) -> None:
        for relay in self._relays:
            relay.wake()

    def stop(self) -> None:
        deadline = monotonic() + STOP_WITHIN
        threads: list[Background | recovery.Recovery] = [*self._threads, self._recovery]
        for thread in threads:
            thread.stop()
        for thread in threads:
            thread.join(deadline - monotonic())
        self.publisher.close()
        self.returns.close()
