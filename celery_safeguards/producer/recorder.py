"""Letting Celery build a message as it always does, and keeping it instead of publishing it."""

from collections.abc import Callable
from copy import deepcopy
from functools import cache, wraps
from typing import Any

from celery import Celery
from celery._state import task_join_will_block
from kombu import Connection, Exchange, Producer, Queue
from kombu.common import Broadcast

from celery_safeguards.message import HEADER, Message, dump_declaration, epoch_seconds


class Recorder(Producer):  # type: ignore[misc]
    exchange = Exchange("")
    auto_declare = False

    def __init__(self, app: Celery, connection: Connection) -> None:
        self._app, self.__connection__ = app, connection
        self.messages: list[Message] = []
        self.also_declare: list[Queue] = []

    @property
    def channel(self) -> Any:
        return self.connection.default_channel

    def publish(self, body: Any, *args: Any, **options: Any) -> None:
        self._unserialized = body
        super().publish(body, *args, **options)

    def _publish(
        self,
        body: str | bytes,
        priority: int | None,
        content_type: str,
        content_encoding: str,
        headers: dict[str, Any],
        properties: dict[str, Any],
        routing_key: str,
        mandatory: bool,
        immediate: bool,
        exchange: str,
        declare: list[Queue | Exchange],
        *_: Any,
    ) -> None:
        facts = headers if "task" in headers else self._unserialized
        is_task = isinstance(facts, dict) and "task" in facts and "id" in facts
        facts = facts if is_task else {}
        if isinstance(properties.get("reply_to"), Queue):
            properties["reply_to"] = properties["reply_to"].name
        also_declare = self.also_declare if is_task else ()
        if is_task and exchange and not declare:
            declare = self._broadcast_exchanges(exchange)
        queues = [entity.name for entity in declare if isinstance(entity, Queue)]
        self.messages.append(
            Message(
                task=facts.get("task", ""),
                task_id=facts.get("id", ""),
                queue=queues[0] if queues else routing_key,
                body=body,
                content_type=content_type,
                content_encoding=content_encoding,
                headers=headers,
                properties=properties,
                priority=priority,
                exchange=exchange,
                routing_key=routing_key,
                declare=[dump_declaration(entity) for entity in (*declare, *also_declare)],
                eta=epoch_seconds(self._app, facts, "eta"),
                expires=epoch_seconds(self._app, facts, "expires"),
            )
        )

    def _broadcast_exchanges(self, name: str) -> list[Exchange]:
        """On Redis, a connection that has not declared a fanout exchange takes it for direct."""
        queues = self._app.amqp.queues.values()
        return [q.exchange for q in queues if isinstance(q, Broadcast) and q.exchange.name == name]


def record(
    send: Callable[..., Any], app: Celery, connection: Connection, options: dict[str, Any]
) -> tuple[Message | None, Any]:
    """Call `send`, which is `send_task` but for its options. Returns the message and the result.

    There is no message if the app's own `amqp_cls`, or a mock, published none through our producer.
    """
    _keep_off_the_network(app.backend.__class__)
    recorder = Recorder(app, connection)
    # With `retry`, Celery and kombu would ask the producer to connect.
    ours = {"producer": recorder, "retry": False, "publisher": None, "connection": None}
    result = send(**{**options, **ours})
    if not recorder.messages:
        return None, result
    message, *companions = sorted(recorder.messages, key=lambda m: m.task_id != result.id)
    message.headers.pop(HEADER, None)
    if options.get("headers") or options.get("stamped_headers"):
        message.headers = deepcopy(message.headers)  # The caller may change them before the commit.
    message.companions = [companion.as_companion() for companion in companions]
    return message, result


@cache
def _keep_off_the_network(backend_class: Any) -> None:
    """Result backends subscribe when a task is called. `.get()` works without that."""
    on_task_call = backend_class.on_task_call

    @wraps(on_task_call)
    def unless_recording(backend: Any, producer: Any, task_id: str) -> Any:
        if not isinstance(producer, Recorder) or not backend.is_async:
            return on_task_call(backend, producer, task_id)
        # The rpc:// backend: its queue must precede the reply.
        if hasattr(backend, "binding") and not task_join_will_block():
            producer.also_declare.append(backend.binding)
        return None

    backend_class.on_task_call = unless_recording
    if hasattr(getattr(backend_class, "ResultConsumer", None), "_consume_from"):
        _unsubscribe_only_if_subscribed(backend_class.ResultConsumer)


def _unsubscribe_only_if_subscribed(consumer_class: Any) -> None:
    # Each result unsubscribes when it is collected, which would wait for a Redis that is down.
    cancel_for = consumer_class.cancel_for

    @wraps(cancel_for)
    def if_subscribed(consumer: Any, task_id: str) -> None:
        if consumer.subscribed_to and consumer._get_key_for_task(task_id) in consumer.subscribed_to:
            cancel_for(consumer, task_id)

    consumer_class.cancel_for = if_subscribed
