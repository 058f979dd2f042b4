"""Which of the app's queues a message reaches, going by its exchange and its routing key."""

import re
from collections.abc import Iterable
from functools import lru_cache, partial

from kombu import Queue, binding
from kombu.common import Broadcast

from celery_safeguards.utils.protocols import App

DELAY_BITS = 28
# For RabbitMQ's native delays: the seconds in binary, any of an earlier try, and the queue's key.
_BITS = rf"(?:[01]\.){{{DELAY_BITS}}}"
_DELAYED_KEY = re.compile(rf"({_BITS})(?:{_BITS})*(.*)", re.DOTALL)
# Only what RabbitMQ and kombu's emulation of it agree on.
_WILDCARDS = {"*": r"[^.]+", "#": ".+"}


def queues_of(app: App) -> list[Queue]:
    """A copy, since a call on another thread may add one."""
    return list(app.amqp.queues.values())


def bound_queues(queues: Iterable[Queue], exchange: str, key: str) -> list[Queue]:
    """Those of them that get a message which is sent to a named exchange."""
    delayed = _delayed(exchange, key)
    takes = partial(_takes_delayed, delayed[2]) if delayed else partial(_takes, exchange, key)
    return [queue for queue in queues if any(map(takes, (queue, *queue.bindings)))]


def _takes_delayed(key: str, bound: Queue | binding) -> bool:
    return getattr(bound.exchange, "type", None) in ("topic", "fanout") and bound.routing_key == key


def _takes(exchange: str, key: str, bound: Queue | binding) -> bool:
    kind, pattern = getattr(bound.exchange, "type", None), bound.routing_key
    if getattr(bound.exchange, "name", None) != exchange:
        return False
    if kind == "topic" and isinstance(pattern, str) and isinstance(key, str):
        return pattern == key or bool(_topic(pattern).fullmatch(key))
    return kind == "fanout" or (kind == "direct" and pattern == key)


@lru_cache(maxsize=1024)
def _topic(pattern: str) -> re.Pattern[str]:
    words = [_WILDCARDS.get(word) or re.escape(word) for word in pattern.split(".")]
    return re.compile(r"\.".join(words))


def is_for_delays(exchange: str) -> bool:
    return "celery_delayed" in exchange


def _delayed(exchange: str, key: str) -> re.Match[str] | None:
    return _DELAYED_KEY.fullmatch(key) if is_for_delays(exchange) else None


def without_delay(exchange: str, key: str) -> str:
    return delayed[2] if (delayed := _delayed(exchange, key)) else key


def delayed_at_most(seconds: int, exchange: str, key: str) -> str:
    """The same key, unless it asks for a longer native delay."""
    if not (delayed := _delayed(exchange, key)) or int(delayed[1][::2], 2) <= seconds:
        return key
    return ".".join([*f"{max(seconds, 0):0{DELAY_BITS}b}", delayed[2]])


def is_broadcast(queue: Queue, is_amqp: bool) -> bool:
    """Whether each worker gets its own copy. Off AMQP, any fanout exchange works so."""
    is_fanout = getattr(queue.exchange, "type", None) == "fanout"
    return isinstance(queue, Broadcast) or (is_fanout and not is_amqp)


def broadcasts(app: App, exchange: object) -> bool:
    if not exchange:
        return False
    is_amqp = app.pool.connection.get_transport_cls().driver_type == "amqp"
    return any(
        is_broadcast(queue, is_amqp) and queue.exchange.name == exchange for queue in queues_of(app)
    )
