"""The threads that a worker, or a dedicated relay, keeps running.

This and `task.py` are the two places where the safeguards are put together.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from celery_safeguards import conf
from celery_safeguards.db import schema
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.connections import Database
from celery_safeguards.relay import publisher
from celery_safeguards.relay.loop import Relay
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation.clock import ClockCheck
from celery_safeguards.revocation.sweep import recovery
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.threads import MAX_BACK_OFF, Background, Job
from celery_safeguards.worker.audit import Audit
from celery_safeguards.worker.deaths import Watch
from celery_safeguards.worker.heartbeat import Heartbeat
from celery_safeguards.worker.presence import Presence
from celery_safeguards.worker.rescue import Rescue
from celery_safeguards.worker.retention import Retention

#: Seconds that a shutdown waits for work in hand, if the database or the broker hangs.
STOP_WITHIN = 5


class Services:
    def __init__(
        self,
        app: App,
        hostname: str,
        capabilities: Callable[[], Capabilities],
        presence: Presence,
        *,
        is_worker: bool,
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
        self._main_relay, self._other_relays = relay(main), list(map(relay, others))
        self._relays = [Background(app, f"relay of database {main!r}", self._relay_main)]
        for alias, other in zip(others, self._other_relays, strict=True):
            name = f"relay of database {alias!r}"
            self._relays.append(Background(app, name, other.step, max_back_off=60))
        heartbeat = Background(app, "heartbeat", self._beat, self._heartbeat.leave)
        self._watch = Watch(app, presence, self.environment, self.publisher, self.wake)
        self._rescues: list[Rescue] = []
        self._rescuers: list[Background] = []
        self._threads = [
            *self._relays,
            heartbeat,
            Background(app, "watch for deaths", self._watch.step, max_back_off=1),
        ]
        for alias in (main, *others):
            self._add_recovery(app, alias, is_worker, MAX_BACK_OFF if alias == main else 60)

    def _add_recovery(self, app: App, alias: str, is_worker: bool, max_back_off: float) -> None:
        shared = (app, alias, self._watch, self.environment, self.for_parked)
        rescue = Rescue(*shared, self.wake_relays, is_worker)
        steps = {
            "rescue": rescue.step,
            "audit": Audit(*shared, self.wake_relays).step,
            "pruning": Retention(alias, self.environment.namespace, self._watch).step,
        }
        threads = [
            Background(app, f"{name} of database {alias!r}", step, max_back_off=max_back_off)
            for name, step in steps.items()
        ]
        self._rescues.append(rescue)
        self._rescuers.append(threads[0])
        self._threads += threads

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

    def wake(self) -> None:
        """A task has lost its process or its message."""
        self.wake_relays()
        for rescuer in self._rescuers:
            rescuer.wake()

    def settle(self) -> None:
        """After `stop`: see to the tasks that this worker's own shutdown has cut off."""
        for rescue in self._rescues:
            rescue.settle_all()

    def leave_wake_ups(self) -> None:
        """After `stop`, for good. With no relay left, held tasks need a worker to be started."""

        def leave() -> None:
            with suppress(Exception):  # They wait for the next worker, whatever starts that.
                if not any(self.environment.live_workers(Database(background=True)).values()):
                    for relay in (self._main_relay, *self._other_relays):
                        relay.leave_wake_ups()
            self.publisher.close()
            self.for_parked.close()

        Job(leave).start().wait(STOP_WITHIN)

    def stop(self) -> None:
        deadline = monotonic() + STOP_WITHIN
        threads: list[Background | recovery.Recovery] = [*self._threads, self._recovery]
        for thread in threads:
            thread.stop()
        for thread in threads:
            thread.join(deadline - monotonic())
        self.publisher.close()
        self.for_parked.close()
