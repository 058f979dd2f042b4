"""The threads that a worker, or a dedicated relay, keeps running.

This and `task.py` are the two places where the three safeguards are put together.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic

from celery_safeguards import conf
from celery_safeguards.db import schema
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.relay import publisher
from celery_safeguards.relay.loop import Relay
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation.clock import ClockCheck
from celery_safeguards.revocation.sweep import recovery
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.threads import Background
from celery_safeguards.worker.heartbeat import Heartbeat

#: Seconds that a shutdown waits for work in hand, if the database or the broker hangs.
STOP_WITHIN = 5


class Services:
    def __init__(
        self, app: App, hostname: str, capabilities: Callable[[], Capabilities], *, is_worker: bool
    ) -> None:
        self.publisher = self.for_parked = publisher.for_background(app.connection_for_write())
        # A parked message goes back to the broker that workers read.
        if publisher.address_of(for_read := app.connection_for_read()) != self.publisher.address:
            self.for_parked = publisher.for_background(for_read)
        self.publisher.markers.make_due()  # After a reconnect, the broker may be empty.
        self.environment = Environment(app, self.publisher, background=True)
        self._heartbeat = Heartbeat(self.environment, hostname, capabilities, self.wake_relays)
        self._clock, self._recovery = ClockCheck(conf.namespace(app)), recovery.Recovery(app)
        # A thread for each database, so that one that hangs holds up no other.
        main, *others = schema.aliases()
        relay = partial(
            Relay, app, publisher=self.publisher, for_parked=self.for_parked, is_in_worker=is_worker
        )
        self._main_relay = relay(main)
        self._relays = [Background(app, f"relay of database {main!r}", self._relay_main)]
        for alias in others:
            name = f"relay of database {alias!r}"
            self._relays.append(Background(app, name, relay(alias).step, max_back_off=60))
        heartbeat = Background(app, "heartbeat", self._beat, self._heartbeat.leave)
        self._threads = [*self._relays, heartbeat]

    def _relay_main(self) -> float:
        self._recovery.poll_if_due()
        return self._main_relay.step()

    def _beat(self) -> float:
        pause = self._heartbeat.step()
        self._clock.run_if_due()
        return pause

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
        self.for_parked.close()
