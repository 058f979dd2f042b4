"""The consumer bootstep and the `inspect` commands: wiring only.

Web processes import this module too, so it imports the rest of `worker` only in a worker.
"""

import logging
from collections.abc import Sequence
from typing import Any

from celery import bootsteps
from celery.signals import worker_ready
from celery.worker.control import inspect_command

from celery_safeguards import conf
from celery_safeguards.compat import consumer as compat
from celery_safeguards.compat import selftest
from celery_safeguards.db.pool import close_pools
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import Consumer


class SafeguardsStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Keeps each task until it ends, also one that this worker cannot run or that others lost.

    Enable it with ``app.steps["consumer"].add(SafeguardsStep)``.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Consumer, **options: object) -> None:
        from celery_safeguards.worker import inspection
        from celery_safeguards.worker.consumer import ConsumerHook
        from celery_safeguards.worker.tracking import Tracker

        super().__init__(consumer, **options)
        conf.settings()  # A wrong setting stops the worker here.
        self._has_started = self._is_running = False
        self.tracker = Tracker(consumer)
        inspection.start_counting()
        worker_ready.connect(_test_hooks)

        def wrap(run: compat.StockHandler) -> compat.Handler:
            hook = ConsumerHook(
                consumer, run, self.tracker, self._parker, self._own, self._acks.requeue_later
            )
            return hook.on_message

        compat.wrap_task_handler(consumer, wrap)
        compat.wrap_loop(consumer, self.tracker.on_lost_connection)

    def start(self, consumer: Consumer) -> None:
        """Called again after each reconnect to the broker."""
        from celery_safeguards.services import Services
        from celery_safeguards.worker.acks import Acks
        from celery_safeguards.worker.capabilities import OwnCapabilities
        from celery_safeguards.worker.parking import Parker

        compat.set_prefetch_only_in_loop(consumer)
        self._own: OwnCapabilities = OwnCapabilities(consumer)
        capabilities = self._own.current
        services = self._services = Services(
            consumer.app, consumer.hostname, capabilities, self.tracker.presence, is_worker=True
        )
        self._acks: Acks = Acks(consumer)
        self._parker: Parker = Parker(
            consumer,
            self._acks,
            capabilities,
            services.environment,
            services.for_parked,
            services.wake_relays,
            self.tracker.deliveries,
        )
        self.tracker.start(services.environment, services.wake)
        self._services.start()
        self._parker.start()
        self._has_started = self._is_running = True

    def stop(self, consumer: Consumer) -> None:
        if self._is_running:
            self._is_running = False
            self._parker.stop()
            self._acks.flush()
            self._acks.close()
            self._services.stop()

    terminate = stop

    def shutdown(self, consumer: Consumer) -> None:
        self.stop(consumer)
        if self._has_started:
            self._acks.flush()  # A slow errback may have returned while the pool finished.
            if self.tracker.stop(self._services.settle):
                self._services.leave_wake_ups()
        else:
            self.tracker.presence.leave(is_for_good=True)
        close_pools()


def _test_hooks(sender: Consumer, **_: object) -> None:
    if not compat.has_step(sender, SafeguardsStep):
        return
    if failures := selftest.failures(sender.app) + compat.check(sender):
        log.once(logging.ERROR, "hooks", "%s", selftest.describe(failures))


@inspect_command()  # type: ignore[untyped-decorator]
def safeguards(state: Any, **_: object) -> dict[str, object]:
    """What the safeguards see and have done."""
    from celery_safeguards.worker import inspection

    consumer = state.consumer
    return {"enabled": compat.has_step(consumer, SafeguardsStep), **inspection.report(consumer)}


@inspect_command(visible=False)  # type: ignore[untyped-decorator]
def safeguards_holds(state: Any, tokens: Sequence[int] = (), **_: object) -> dict[str, object]:
    """Which of these messages this worker has to account for."""
    for step in state.consumer.steps:
        if isinstance(step, SafeguardsStep):
            tracker = step.tracker
            return {
                "worker": tracker.presence.id,
                "tokens": tracker.holds(tokens),
                "is_behind": tracker.deliveries.is_behind,
            }
    return {}
