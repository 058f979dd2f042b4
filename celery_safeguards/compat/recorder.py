"""Letting Celery build a message as it always does, and keeping it instead of publishing it."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from functools import cache
from inspect import signature
from typing import Any, NamedTuple

from celery.app.amqp import AMQP
from kombu import Connection, Exchange, Producer, Queue
from kombu.common import Broadcast

from celery_safeguards import routing
from celery_safeguards.compat import patches
from celery_safeguards.compat.celery import may_wait_for_results
from celery_safeguards.compat.patches import Method
from celery_safeguards.message import HEADER, Message, dump_declaration, epoch_seconds
from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import App, Backend, Options, Result


class _Publication(NamedTuple):
    """The first arguments of `Producer._publish`: a message that is serialized and compressed."""

    body: str | bytes
    priority: int | None
    content_type: str
    content_encoding: str
    headers: dict[str, Any]
    properties: dict[str, Any]
    routing_key: str
    mandatory: bool
    immediate: bool
    exchange: str
    declare: list[Queue | Exchange]


class Recording(NamedTuple):
    #: None if the app's own `amqp_cls`, or a mock, published nothing through kombu.
    message: Message | None
    result: Result
    #: The connection of the `amqp_cls`'s own producer, if it used one.
    connection: Connection | None


class Recorder(Producer):  # type: ignore[misc]
    exchange = Exchange("")
    auto_declare = False

    def __init__(self, app: App, connection: Connection, may_declare: bool) -> None:
        self._app, self.__connection__, self._may_declare = app, connection, may_declare
        self._unserialized: object = None
        self.messages: list[Message] = []
        self.also_declare: list[Queue] = []
        self.other_connection: Connection | None = None

    @property
    def channel(self) -> object:
        return self.connection.default_channel

    def publish(self, body: object, *args: object, **options: object) -> None:
        self._unserialized = body
        super().publish(body, *args, **options)

    def _publish(self, *arguments: Any) -> None:
        given = _Publication._make(arguments[: len(_Publication._fields)])
        facts = given.headers if "task" in given.headers else self._unserialized
        if not (isinstance(facts, dict) and "task" in facts and "id" in facts):
            facts = {}  # An event, or something of the `amqp_cls`'s own.
        if isinstance(given.properties.get("reply_to"), Queue):
            given.properties["reply_to"] = given.properties["reply_to"].name
        declare = given.declare or (self._broadcast_exchanges(given.exchange) if facts else [])
        queue, undeclared = self._destination(given, declare) if facts else (given.routing_key, [])
        self.messages.append(
            Message(
                task=facts.get("task", ""),
                task_id=facts.get("id", ""),
                queue=queue,
                body=given.body,
                content_type=given.content_type,
                content_encoding=given.content_encoding,
                headers=given.headers,
                properties=given.properties,
                priority=given.priority,
                exchange=given.exchange,
                routing_key=given.routing_key,
                declare=list(
                    map(
                        dump_declaration,
                        [*declare, *undeclared, *(self.also_declare if facts else ())],
                    )
                ),
                eta=epoch_seconds(self._app, facts, "eta"),
                expires=epoch_seconds(self._app, facts, "expires"),
            )
        )

    def _destination(
        self, given: _Publication, declare: Sequence[Queue | Exchange]
    ) -> tuple[str, list[Queue]]:
        """Its queue's name, and the queue itself if Celery would not declare that.

        Celery names none, or the default one, for a route by key, a retry and a native delay.
        """
        declared = [entity for entity in declare if isinstance(entity, Queue)]
        route = given.exchange, given.routing_key
        if given.exchange and not routing.broadcasts(self._app, given.exchange):
            if bound := routing.bound_queues(declared, *route):
                return bound[0].name, []
            if bound := routing.bound_queues(routing.queues_of(self._app), *route):
                # One that ends with its consumer is not ours to create.
                is_safe = (
                    len(bound) == 1 and bound[0].can_cache_declaration and not bound[0].expires
                )
                return bound[0].name, bound if is_safe and self._may_declare else []
        return declared[0].name if declared else routing.without_delay(*route), []

    def _broadcast_exchanges(self, name: str) -> list[Exchange]:
        """On Redis, a connection that has not declared a fanout exchange takes it for direct."""
        queues = routing.queues_of(self._app) if name else ()
        return [q.exchange for q in queues if isinstance(q, Broadcast) and q.exchange.name == name]


_recording: ContextVar[tuple[Recorder, str] | None] = ContextVar("recording", default=None)


def record(
    send: Callable[..., Result], app: App, name: str, connection: Connection, options: Options
) -> Recording:
    """Call `send`, which is `send_task` but for its options."""
    if not can_record():
        raise RuntimeError(
            "celery_safeguards cannot hold a task back with this release of kombu: "
            "Producer._publish has changed."
        )
    _keep_off_the_network(app.backend.__class__)
    recorder = Recorder(app, connection, may_declare=options.get("declare") is None)
    # With `retry`, Celery and kombu would ask the producer to connect.
    options = {
        **options,
        "producer": recorder,
        "retry": False,
        "publisher": None,
        "connection": None,
    }
    if type(app.amqp) is AMQP:
        result = send(**options)
    else:
        patches.PUBLISH.install(_record_from_other_producers)
        with setting(_recording, (recorder, name)):
            result = send(**options)
    if not recorder.messages:
        return Recording(None, result, None)
    message, *companions = sorted(recorder.messages, key=lambda m: m.task_id != result.id)
    message.headers.pop(HEADER, None)
    if options.get("headers") or options.get("stamped_headers"):
        message.headers = deepcopy(message.headers)  # The caller may change them before the commit.
    message.companions = [companion.as_companion() for companion in companions]
    return Recording(message, result, recorder.other_connection)


@cache
def can_record() -> bool:
    method = getattr(Producer, "_publish", None)
    names = tuple(signature(method).parameters)[1:] if method else ()
    return names[: len(_Publication._fields)] == _Publication._fields


def _record_from_other_producers(stock: Method, producer: Producer, *arguments: Any) -> object:
    if recording := _recording.get():
        recorder, name = recording
        if arguments[_Publication._fields.index("headers")].get("task") == name and not any(
            message.task for message in recorder.messages
        ):
            recorder.other_connection = producer.connection
            recorder._publish(*arguments)
            return None
    return stock(producer, *arguments)


@cache
def _keep_off_the_network(backend_class: type) -> None:
    """A result backend subscribes when a task is called. For ours, `subscriptions` does, later."""
    patches.wrap(backend_class, "on_task_call", _unless_recording)
    consumer_class = getattr(backend_class, "ResultConsumer", None)
    # Celery 5.7 does this itself.
    if hasattr(consumer_class, "_consume_from") and not hasattr(consumer_class, "_locked"):
        patches.wrap(consumer_class, "cancel_for", _only_if_subscribed)


def _unless_recording(stock: Method, backend: Backend, producer: object, task_id: str) -> object:
    if not isinstance(producer, Recorder) or not backend.is_async:
        return stock(backend, producer, task_id)
    # The rpc:// backend: its queue must precede the reply.
    if (binding := getattr(backend, "binding", None)) and may_wait_for_results():
        producer.also_declare.append(binding)
    return None


def needs_subscription(result: Result) -> bool:
    backend = result.backend
    is_pushed = backend.is_async and not hasattr(backend, "binding")
    return is_pushed and not getattr(result, "ignored", False)


def _only_if_subscribed(stock: Method, consumer: Any, task_id: str) -> None:
    # Each result unsubscribes when it is collected, which would wait for a Redis that is down.
    if consumer.subscribed_to and consumer._get_key_for_task(task_id) in consumer.subscribed_to:
        stock(consumer, task_id)
