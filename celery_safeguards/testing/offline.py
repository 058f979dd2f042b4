"""Every Celery app with a broker and a result backend in memory, whatever its settings say."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.cache import CacheBackend
from celery.result import AsyncResult
from kombu.transport import memory, virtual
from kombu.utils import json
from kombu.utils.functional import LRUCache

from celery_safeguards.compat.testing import replacing_servers
from celery_safeguards.utils import threads
from celery_safeguards.utils.protocols import App

#: Takes the app, the queue's name, and the message as a worker would get it.
Receiver = Callable[[App, str, virtual.Message], None]


@contextmanager
def offline(receive: Receiver) -> Iterator[None]:
    with (
        replacing_servers(cache(lambda app: _transport(app, receive)), cache(_backend)),
        patch.object(threads, "are_available", lambda: False),  # Messages arrive in this thread.
    ):
        yield


def _transport(app: App, receive: Receiver) -> type:
    class Channel(memory.Channel):  # type: ignore[misc]
        def _put(self, queue: str, message: dict[str, Any], **_: object) -> None:
            # A copy: the caller still holds the objects in its headers.
            receive(app, queue, self.Message(json.loads(json.dumps(message)), channel=self))

        def _put_fanout(self, exchange: str, message: Any, routing_key: str, **_: object) -> None:
            for queue in self._lookup(exchange, routing_key):
                self._put(queue, message)

    members = {"Channel": Channel, "global_state": virtual.BrokerState()}
    return type("Transport", (memory.Transport,), members)


def _backend(app: App) -> object:
    is_wanted = (app.backend_cls or app.conf.result_backend) not in (None, "", "disabled")
    return _Results(app) if is_wanted else DisabledBackend(app)


class _Results(CacheBackend):  # type: ignore[misc]
    supports_native_join = False  # Every wait then goes through `wait_for_pending`.

    def __init__(self, app: App) -> None:
        super().__init__(app, url="memory://")
        self.client.cache = LRUCache()

    def wait_for_pending(self, result: AsyncResult, *args: object, **kwargs: object) -> object:
        if self.get_state(result.id) not in states.READY_STATES:
            raise RuntimeError(
                f"Task {result.id} has no result, and no worker will give it one while tasks are "
                "captured. Call run() on the captured tasks first."
            )
        return super().wait_for_pending(result, *args, **kwargs)
