"""The consumer bootstep: wiring only."""

from collections.abc import Callable
from typing import Any

from celery import bootsteps

from celery_safeguards import conf
from celery_safeguards.db.pool import close_pools
from celery_safeguards.worker.acks import Acks
from celery_safeguards.worker.capabilities import OwnCapabilities
from celery_safeguards.worker.consumer import Intake
from celery_safeguards.worker.parking import Parker
from celery_safeguards.worker.service import Services


class SafeguardsStep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Keeps the tasks that this worker cannot run, and sends what producers left behind.

    Enable it with ``app.steps["consumer"].add(SafeguardsStep)``.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **options: Any) -> None:
        super().__init__(consumer, **options)
        conf.settings()  # A wrong setting stops the worker here.
        self._is_running = False
        self._acks: Acks | None = None
        create_stock_handler = consumer.create_task_handler

        def create_task_handler(*args: Any, **kwargs: Any) -> Callable[[Any], Any]:
            stock_handler = create_stock_handler(*args, **kwargs)
            return Intake(consumer, stock_handler, self.parker.keep).on_message

        consumer.create_task_handler = create_task_handler

    def start(self, consumer: Any) -> None:
        """Called again after each reconnect to the broker."""
        capabilities = OwnCapabilities(consumer).current
        self._services = Services(consumer.app, consumer.hostname, capabilities)
        self._acks = Acks(consumer)
        self.parker = Parker(
            consumer, self._acks, capabilities, self._services.returns, self._services.wake_relays
        )
        self._services.start()
        self.parker.start()
        self._is_running = True

    def stop(self, consumer: Any) -> None:
        if self._is_running and self._acks:
            self._is_running = False
            self.parker.stop()
            self._acks.flush()
            self._acks.close()
            self._services.stop()

    terminate = stop

    def shutdown(self, consumer: Any) -> None:
        self.stop(consumer)
        if self._acks:
            self._acks.flush()  # A slow ending may have ended while the pool finished its tasks.
        close_pools()
