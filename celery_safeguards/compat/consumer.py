"""The patches and the undocumented names of Celery and kombu that a worker and the sweep need.

The patches are on one worker's own objects, and only `SafeguardsStep` installs them.
"""

import re
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, TypeAlias
from uuid import UUID
from weakref import ReferenceType

import celery
import kombu
from amqp.exceptions import PreconditionFailed, RecoverableConnectionError
from celery import signals
from celery.worker import state as worker_state
from celery.worker.request import Request

from celery_safeguards.compat import patches, redis
from celery_safeguards.utils.protocols import App, Consumer, Kwargs, Task

#: Celery's own handler of a delivered message.
StockHandler: TypeAlias = Callable[[kombu.Message], object]
#: Ours, which is also told the name of the queue that the message came from.
Handler: TypeAlias = Callable[[kombu.Message, str], object]

#: Celery documents a task id as a string, but sends and runs these too.
TASK_ID_TYPES = (str, UUID, int, float)

#: That of the message in hand.
_queue: ContextVar[str] = ContextVar("queue", default="")


# The patches.


class _HandlerPatch:
    def __init__(self, consumer: Consumer, wrap: Callable[[StockHandler], Handler]) -> None:
        self._consumer, self._wrap = consumer, wrap
        self._create_stock_handler = consumer.create_task_handler
        # For `check`.
        self.patched_channel: object = None
        self.patched_queues: set[str] = set()

    def create_task_handler(self, *args: object, **kwargs: object) -> StockHandler:
        """Celery calls this after each connect, just before it starts to consume."""
        handler = self._wrap(self._create_stock_handler(*args, **kwargs))
        self._patch_basic_consume(self._consumer.task_consumer.channel)

        def on_decode_error(delivery: kombu.Message, error: Exception) -> object:
            """kombu calls this in place of the handler if it could not decompress the body."""
            is_compressed = isinstance(delivery, kombu.Message) and delivery.errors
            if is_compressed and "task" in delivery.headers:
                return handler(delivery, _queue.get())
            return self._consumer.on_decode_error(delivery, error)  # type: ignore[attr-defined]

        self._consumer.task_consumer.on_decode_error = on_decode_error
        return lambda delivery: handler(delivery, _queue.get())

    def _patch_basic_consume(self, channel: Any) -> None:
        """A message does not say which queue it came from. Only that queue's callback knows."""
        stock = channel.basic_consume

        def basic_consume(queue: str = "", *args: object, **options: Any) -> object:
            def note_queue(raw: object) -> object:
                _queue.set(queue)
                return callback(raw)

            if callback := options.get("callback", False):
                options["callback"] = note_queue
                self.patched_queues.add(queue)
            return stock(queue, *args, **options)

        channel.basic_consume = basic_consume
        self.patched_channel, self.patched_queues = channel, set()


def wrap_task_handler(consumer: Consumer, wrap: Callable[[StockHandler], Handler]) -> None:
    """See each message before Celery does. Its `task_unknown` signal comes after the discard."""
    patch = _HandlerPatch(consumer, wrap)
    consumer.create_task_handler = patch.create_task_handler
    vars(consumer)["safeguards_patch"] = patch


def wrap_loop(consumer: Consumer, on_lost_connection: Callable[[], None]) -> None:
    """No signal says that the connection is lost. And at two such losses, Celery would exit."""

    def loop(stock: patches.Method, /, *args: object) -> object:
        if redis.is_kombu_redis(consumer.connection):
            redis.guard_lost_channel(consumer.task_consumer.channel)
        try:
            return stock(*args)
        except Exception as error:
            on_lost_connection()
            # RabbitMQ's `consumer_timeout`. It has requeued the messages, and they are only copies.
            if isinstance(error, PreconditionFailed) and "timed out" in str(error):
                raise RecoverableConnectionError(str(error)) from error
            raise

    patches.wrap(consumer, "loop", loop)


def set_prefetch_only_in_loop(consumer: Consumer) -> None:
    """After a reconnect, Celery restores the count from a pool's threads, which wait for an answer.

    Two threads then read one socket, and the worker can go deaf with messages in hand. The loop
    sends any count that has changed.
    """
    loop = threading.get_ident()

    def set_count(stock: patches.Method, /, count: int) -> object:
        return stock(count) if threading.get_ident() == loop else count

    if is_amqp(consumer):
        patches.wrap(consumer.qos, "set", set_count)


# A worker.


def has_step(consumer: Consumer, step: type) -> bool:
    """`app.steps` may hold dotted names, and steps that were added too late to start."""
    return any(isinstance(started, step) for started in consumer.steps)


def configured_prefetch(consumer: Consumer) -> int:
    """The prefetch count before ETA tasks and we have raised it. It changes with the pool."""
    return consumer.initial_prefetch_count


def is_amqp(consumer: Consumer) -> bool:
    """An AMQP broker pushes messages and has real exchanges. kombu emulates that on the others."""
    return bool(consumer.connection.transport.driver_type == "amqp")


def has_fixed_prefetch(consumer: Consumer) -> bool:
    """With quorum queues, the count is fixed once a consumer has started. Celery 5.4 has none."""
    return is_amqp(consumer) and getattr(consumer, "qos_global", None) is False


def is_revoked_by_id(task_id: object) -> bool:
    """Celery applies `control.revoke` only to tasks that it knows."""
    return task_id in worker_state.revoked


def may_be_rejected(delivery: kombu.Message) -> bool:
    """RabbitMQ says why it has dead-lettered one. SQS brings one back by its policy, unmarked."""
    if "sqs_message" in (delivery.delivery_info or {}):
        return True
    deaths = delivery.headers.get("x-death")
    return isinstance(deaths, list) and any(
        isinstance(death, dict) and death.get("reason") == "rejected" for death in deaths
    )


# A task.


def argument_check_of_delay(task: Task) -> Callable[..., object] | None:
    """The function with the task's parameters and no body, that `delay` checks a call with."""
    return getattr(task, "__header__", None)


def has_own_strategy(task: Task) -> bool:
    """Then the task reads its messages in its own way, as celery-batches does."""
    return bool(getattr(task, "Strategy", None) != celery.Task.Strategy)


def routed_queue(app: App, task: Task) -> object:
    """A task's queue, or its name. `Router.route` would add it to those that this worker reads."""
    route = app.amqp.router.lookup_route(task.name, (), {}, {}, task)
    return route if isinstance(route, str) else route["queue"]


_KWARGSREPR_CUT_AT = 1000
_KWARGSREPR = re.compile(r"\{(\}$|'\w+': )")


def is_projects_own(function: object) -> bool:
    """Whether it is neither Celery's nor ours."""
    module = getattr(function, "__module__", None) or ""
    return not module.startswith(("celery.", "celery_safeguards."))


def may_change_keywords() -> bool:
    """Whether a signal receiver could add a keyword or remove one, or connect one that does."""
    receivers = (
        each() if isinstance(each, ReferenceType) else each
        for name in ("before_task_publish", "task_received", "task_prerun", "worker_process_init")
        for _, each in list(getattr(signals, name).receivers)
    )
    return any(map(is_projects_own, filter(None, receivers)))


def keywords_in_repr(kwargs: Kwargs, headers: Mapping[str, object]) -> Kwargs | None:
    """Those that were there before `before_task_publish`, which only `kwargsrepr` tells.

    None if that is cut short, or is no dictionary.
    """
    text = headers.get("kwargsrepr")
    if not (isinstance(text, str) and len(text) < _KWARGSREPR_CUT_AT and _KWARGSREPR.match(text)):
        return None
    return {name: value for name, value in kwargs.items() if f"'{name}': " in text}


# The self-test.


def check(consumer: Consumer) -> list[str]:
    """Name each patch that has not taken, and each name above that has gone.

    Whether the patches took shows only once the worker consumes, as it does at `worker_ready`.
    """
    expected: list[tuple[str, object, tuple[str, ...]]] = [
        ("Consumer", consumer, ("steps", "initial_prefetch_count", "on_decode_error")),
        ("Signal", signals.task_prerun, ("receivers",)),
        ("Request", Request, ("_already_cancelled", "on_reject", "message")),
        ("Transport", consumer.connection.transport, ("driver_type",)),
        (
            "celery.worker.state",
            worker_state,
            ("revoked", "requests", "should_stop", "should_terminate"),
        ),
        ("Task", consumer.app.tasks["celery.accumulate"], ("__header__", "Strategy")),
        ("Router", consumer.app.amqp.router, ("lookup_route",)),
    ]
    if redis.is_kombu_redis(consumer.connection):
        expected.append(("Channel", consumer.task_consumer.channel, redis.CHANNEL_NAMES))
    missing = [
        f"{label}.{name}"
        for label, owner, names in expected
        for name in names
        if not hasattr(owner, name)
    ]
    return [*_patches_not_taken(consumer), *missing]


def _patches_not_taken(consumer: Consumer) -> list[str]:
    patch, tasks = vars(consumer).get("safeguards_patch"), consumer.task_consumer
    consumed = {queue.name for queue in tasks.queues if tasks.consuming_from(queue)}
    if patch is None or (consumed and patch.patched_channel is not tasks.channel):
        return ["Consumer.create_task_handler"]
    return ["Channel.basic_consume"] if consumed - patch.patched_queues else []
