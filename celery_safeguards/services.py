"""The threads that a worker, or a dedicated relay, keeps running while it has the broker.

This and `task.py` are the two places where the safeguards are put together.
"""

from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from celery_safeguards import conf
from celery_safeguards.db import schema
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.connections import Database
from celery_safeguards.relay import publisher
from celery_safeguards.relay.loop import Relay
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation.clock import ClockCheck
from celery_safeguards.revocation.resuming import Resuming
from celery_safeguards.revocation.sweep.recovery import Recovery
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.threads import MAX_BACK_OFF, Background, Job
from celery_safeguards.worker.audit import Audit
from celery_safeguards.worker.chords import Chords
from celery_safeguards.worker.deaths import Watch
from celery_safeguards.worker.heartbeat import Heartbeat
from celery_safeguards.worker.presence import Presence
from celery_safeguards.worker.rescue import Rescue
from celery_safeguards.worker.retention import Retention
from celery_safeguards.worker.unparking import Unparking

#: Seconds that a shutdown waits, at each step, if the database or the broker hangs.
STOP_WITHIN = 5
MAX_BACK_OFF_ELSEWHERE = 60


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
        self.app, self.capabilities, self.is_worker = app, capabilities, is_worker
        self.publisher = self.for_parked = publisher.for_background(app.connection_for_write())
        # A parked message goes back to the broker that workers read.
        if publisher.address_of(for_read := app.connection_for_read()) != self.publisher.address:
            self.for_parked = publisher.for_background(for_read)
        self.publisher.markers.make_due()  # After a reconnect, the broker may be empty.
        self.environment = Environment(app, self.publisher, background=True)
        self.watch = Watch(app, presence, self.environment, self.publisher, self.wake)
        self._heartbeat = Heartbeat(self.environment, hostname, capabilities, self._unpark)
        self._clock, self._sweeps = ClockCheck(conf.namespace(app)), Recovery(app)
        main, *others = schema.aliases()
        self._databases = [_OfDatabase(self, main, self._sweeps.poll_if_due)]
        self._databases += [_OfDatabase(self, alias) for alias in others]
        #: A stop waits for these. The others leave nothing half done.
        self._awaited = [
            Background(app, "heartbeat", self._beat, self._heartbeat.leave),
            *(
                thread
                for each in self._databases
                for thread in (each.relaying, each.rescuing, each.ending)
            ),
        ]
        self._threads = [
            *self._awaited,
            Background(app, "watch for deaths", self.watch.step, max_back_off=1),
            *(thread for each in self._databases for thread in each.others),
        ]

    def _beat(self) -> float:
        pause = self._heartbeat.step()
        self._clock.run_if_due()
        return pause

    def _unpark(self) -> None:
        for each in self._databases:
            each.unpark()

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def wake_relays(self) -> None:
        for each in self._databases:
            each.relaying.wake()

    def wake(self) -> None:
        """A task has lost its process or its message."""
        self.wake_relays()
        for each in self._databases:
            each.rescuing.wake()

    def stop(self) -> None:
        deadline = monotonic() + STOP_WITHIN
        self._sweeps.stop()
        for thread in self._threads:
            thread.stop()
        for thread in self._awaited:
            thread.join(deadline - monotonic())
        self._sweeps.join(deadline - monotonic())
        self._close()

    def settle(self) -> None:
        """After `stop`: see to the tasks that this worker's own shutdown has cut off."""
        for each in self._databases:
            each.rescue.restart_lost()
            each.rescue.end_lost()

    def leave_wake_ups(self) -> None:
        """After `stop`, for good. With no relay left, held tasks need a worker to be started."""

        def leave() -> None:
            with suppress(Exception):  # They wait for the next worker, whatever starts that.
                if not any(self.environment.live_workers(Database(background=True)).values()):
                    for each in self._databases:
                        each.relay.leave_wake_ups()
            self._close()

        Job(leave).start().wait(STOP_WITHIN)

    def _close(self) -> None:
        self.publisher.close()
        self.for_parked.close()


class _OfDatabase:
    """Each database has threads of its own, so that one that hangs holds up no other."""

    def __init__(
        self, services: Services, alias: str, before_relaying: Callable[[], None] = lambda: None
    ) -> None:
        app, environment, watch = services.app, services.environment, services.watch
        back_off = MAX_BACK_OFF if alias == conf.settings().database else MAX_BACK_OFF_ELSEWHERE

        def thread(name: str, step: Callable[[], float | None]) -> Background:
            return Background(app, f"{name} of database {alias!r}", step, max_back_off=back_off)

        self.relay = Relay(
            app, alias, services.publisher, services.for_parked, is_in_worker=services.is_worker
        )
        self._before_relaying, self.relaying = before_relaying, thread("relay", self._relay)
        shared = (app, alias, watch, environment, services.for_parked, self.relaying.wake)
        self.rescue = Rescue(*shared, services.is_worker, lambda: self.ending.wake())
        self.rescuing = thread("rescue", self.rescue.step)
        self.ending: Background = thread("ending of lost tasks", self.rescue.end_lost)
        self._unparking = Unparking(alias, environment, services.capabilities, self.relaying.wake)
        self._unparker = thread("unparking", self._unparking.step)
        resuming = Resuming(alias, environment, lambda: watch.rank == 0, self.relaying.wake)
        self.others = [
            self._unparker,
            thread("audit", Audit(*shared).step),
            thread("resuming", resuming.step),
            thread("renewal of chords", Chords(app, alias, lambda: watch.rank == 0).step),
            thread("pruning", Retention(alias, environment.namespace, watch).step),
        ]

    def _relay(self) -> float:
        self._before_relaying()
        return self.relay.step()

    def unpark(self) -> None:
        self._unparking.begin_anew()
        self._unparker.wake()
