"""A stock Celery client in the test's own process, to send by name and to look at results."""

from typing import Any

from celery import Celery
from kombu.exceptions import ChannelError

from tests.support.waiting import TIMEOUT, wait_until


class Client:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.app = Celery("client", set_as_current=False, fixups=[])
        self.app.conf.update(settings)
        # Otherwise it would adopt every shared task that this process has imported.
        self.app.finalized = True

    def send_task(self, name: str, *args: Any, **options: Any) -> str:
        """Send as a producer without the plugin would, and return the task id."""
        with self.app.connection_for_write() as connection:
            return self.app.send_task(
                name, args, producer=self.app.amqp.Producer(connection), **options
            ).id

    def state(self, task_id: str) -> str:
        return self.app.backend.get_task_meta(task_id, cache=False)["status"]

    def wait_for_state(self, task_id: str, state: str, *, timeout: float = TIMEOUT) -> Any:
        """Wait for the state, and return the task's result or exception."""
        __tracebackhide__ = True
        wait_until(
            lambda: self.state(task_id) == state,
            f"task {task_id} to be {state}",
            timeout=timeout,
            show=lambda: self.app.backend.get_task_meta(task_id, cache=False),
        )
        return self.app.backend.get_task_meta(task_id, cache=False)["result"]

    def queue_length(self, queue: str = "celery") -> int:
        """How many messages wait in the queue, leaving out those that a worker has taken."""
        with self.app.connection_for_write() as connection:
            try:
                return connection.default_channel.queue_declare(queue, passive=True).message_count
            except ChannelError:
                return 0

    def close(self) -> None:
        self.app.close()
