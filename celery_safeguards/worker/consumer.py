"""Sorting a worker's messages into those that Celery can run and those that we keep."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import kombu
from celery.exceptions import NotRegistered
from celery.worker import state as worker_state
from kombu.common import Broadcast

from celery_safeguards import conf
from celery_safeguards.message import PICKLE, Message, accepted_content
from celery_safeguards.worker.arrival import Arrival, Skip
from celery_safeguards.worker.capabilities import argument_check, shape_of

RETIRED = Skip("retired", "its name is listed in RETIRED")
REVOKED_BY_ID = Skip("revoked", "its id was revoked through Celery")

SUMMARY_CUT_AT = 1000
# Callers may put any text in its place, to hide secrets.
_SUMMARY = re.compile(r"\{(\}$|'\w+': )")


class Intake:
    def __init__(
        self, consumer: Any, run: Callable[[Any], Any], keep: Callable[[Arrival], None]
    ) -> None:
        self._app, self._known = consumer.app, consumer.strategies
        self._task_consumer = consumer.task_consumer
        self._run, self._keep = run, keep
        self._renamed, self._retired = conf.settings().renamed, conf.settings().retired
        self._accept = accepted_content(consumer.app, pickle=True)
        self._is_amqp = consumer.connection.transport.driver_type == "amqp"
        self._checks: dict[str, Callable[..., Any] | None] = {}
        self._queue = ""
        self._note_queues(self._task_consumer.channel)

    def _note_queues(self, channel: Any) -> None:
        # A message does not say which queue it came from. Only its consumer's callback knows.
        basic_consume = channel.basic_consume

        def consume_noting_queue(queue: str = "", *more: Any, **options: Any) -> Any:
            callback: Any = options.get("callback")

            def on_delivery(raw: Any) -> Any:
                self._queue = queue
                return callback(raw)

            if callback:
                options["callback"] = on_delivery
            return basic_consume(queue, *more, **options)

        channel.basic_consume = consume_noting_queue

    def on_message(self, delivery: kombu.Message) -> Any:
        try:
            problem = self._problem_with(delivery)
            arrival = problem and self._arrival(delivery, problem)
        except Exception:
            arrival = None  # Malformed, and Celery has its own way with those.
        return self._keep(arrival) if arrival else self._run(delivery)

    def _problem_with(self, delivery: kombu.Message) -> Exception | Skip | None:
        facts = delivery.headers if "task" in delivery.headers else delivery.payload
        name = facts["task"]
        latest = self._renamed.get(name, name)
        if latest in self._retired:
            return RETIRED
        if latest not in self._known:
            if name not in self._known:
                unknown: Exception = NotRegistered(name)
                return unknown
            latest = name
        if latest not in self._checks:
            self._checks[latest] = argument_check(self._app.tasks.get(latest))
        if check := self._checks[latest]:
            args, kwargs = _arguments(delivery.payload)
            if _misfit(check, args, kwargs):
                as_called = _as_called(kwargs, delivery.headers.get("kwargsrepr"))
                if misfit := _misfit(check, args, as_called):
                    return misfit
        facts["task"] = latest
        return None

    def _arrival(self, delivery: kombu.Message, problem: Exception | Skip) -> Arrival | None:
        queue = next(queue for queue in self._task_consumer.queues if queue.name == self._queue)
        if delivery.content_type not in self._accept or self._is_broadcast(queue):
            return None
        message = Message.received(self._app, delivery, queue.name, queue)
        if not isinstance(message.task, str) or not isinstance(message.task_id, str):
            return None
        # The arguments of an unknown task may be of types that this release lacks.
        if isinstance(problem, TypeError) or delivery.content_type != PICKLE:
            is_json = delivery.content_type == "application/json"
            args, kwargs = _arguments(json.loads(delivery.body) if is_json else delivery.payload)
            as_called = _as_called(kwargs, delivery.headers.get("kwargsrepr"))
            message.header.shape = shape_of(args, as_called)
        if message.task_id in worker_state.revoked:
            problem = REVOKED_BY_ID
        return Arrival(delivery, message, problem)

    def _is_broadcast(self, queue: kombu.Queue) -> bool:
        """Whether the queue is this worker's alone, so that no other could take the message."""
        if isinstance(queue, Broadcast) or queue.exclusive:
            return True
        return not self._is_amqp and getattr(queue.exchange, "type", None) == "fanout"


def _misfit(check: Callable[..., Any], args: Any, kwargs: Any) -> TypeError | None:
    try:
        check(*args, **kwargs)
    except TypeError as error:
        return error.with_traceback(None)
    return None


def _as_called(kwargs: Mapping[str, Any], summary: object) -> Mapping[str, Any]:
    """Without the keywords that a hook added at publishing, since another will remove them.

    Celery's summary of the keywords is older than that hook.
    """
    if isinstance(summary, str) and len(summary) < SUMMARY_CUT_AT and _SUMMARY.match(summary):
        return {name: value for name, value in kwargs.items() if f"'{name}': " in summary}
    return {name: value for name, value in kwargs.items() if not name.startswith("_")}


def _arguments(payload: Any) -> tuple[Any, Any]:
    if isinstance(payload, (list, tuple)):
        args, kwargs, _ = payload
    else:
        args, kwargs = payload.get("args", ()), payload.get("kwargs", {})
    if not isinstance(args, (list, tuple)) or not isinstance(kwargs, (dict, Mapping)):
        raise ValueError("malformed arguments")
    return args, kwargs
