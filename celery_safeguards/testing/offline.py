"""Every Celery app with a broker and a result backend in memory, whatever its settings say."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

from celery import Celery, states
from celery.app.amqp import AMQP
from celery.app.utils import Settings
from celery.backends.base import DisabledBackend
from celery.backends.cache import CacheBackend
from celery.result import AsyncResult
from kombu import Connection
from kombu.pools import ProducerPool
from kombu.transport import memory, virtual
from kombu.utils import json
from kombu.utils.functional import LRUCache

from celery_safeguards.utils import threads

#: Takes the app, the queue's name, and the message as a worker would get it.
Receiver = Callable[[Celery, str, virtual.Message], None]


@contextmanager
def offline(receive: Receiver) -> Iterator[None]:
    transport_of = cache(lambda app: _transport(app, receive))
    pool_of = cache(lambda app: app.connection_for_write().Pool())
    producers_of = cache(lambda app: ProducerPool(pool_of(app)))
    replacements = [
        (Celery, "_connection", lambda app, *_, **__: Connection(transport=transport_of(app))),
        (Celery, "pool", property(pool_of)),
        (AMQP, "producer_pool", property(lambda amqp: producers_of(amqp.app))),
        (threads, "are_available", lambda: False),  # Messages arrive in the test's own thread.
        (Celery, "backend", property(cache(_backend))),
    ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        never = property(lambda _: False)  # It wins over an attribute of one app's settings.
        stack.enter_context(patch.object(Settings, "task_always_eager", never, create=True))
        yield


def _transport(app: Celery, receive: Receiver) -> type:
    class Channel(memory.Channel):  # type: ignore[misc]
        def _put(self, queue: str, message: dict[str, Any], **_: Any) -> None:
            # A copy: the caller still holds the objects in its headers.
            receive(app, queue, self.Message(json.loads(json.dumps(message)), channel=self))

        def _put_fanout(self, exchange: str, message: Any, routing_key: Any, **_: Any) -> None:
            for queue in self._lookup(exchange, routing_key):
                self._put(queue, message)

    members = {"Channel": Channel, "global_state": virtual.BrokerState()}
    return type("Transport", (memory.Transport,), members)


def _backend(app: Celery) -> Any:
    is_wanted = (app.backend_cls or app.conf.result_backend) not in (None, "", "disabled")
    return _Results(app) if is_wanted else DisabledBackend(app)


class _Results(CacheBackend):  # type: ignore[misc]
    supports_native_join = False  # Every wait then goes through `wait_for_pending`.

    def __init__(self, app: Celery) -> None:
        super().__init__(app, url="memory://")
        self.client.cache = LRUCache()

    def wait_for_pending(self, result: AsyncResult, *args: Any, **kwargs: Any) -> Any:
        if self.get_state(result.id) not in states.READY_STATES:
            raise RuntimeError(
                f"Task {result.id} has no result, and no worker will give it one while tasks are "
                "captured. Call run() on the captured tasks first."
            )
        return super().wait_for_pending(result, *args, **kwargs)
