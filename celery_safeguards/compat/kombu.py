"""kombu's and py-amqp's private parts, for publishing a message."""

from collections.abc import Mapping

import amqp
from kombu import Connection
from kombu.transport import virtual


def has_route(channel: object, exchange: str, routing_key: str) -> bool:
    """kombu's virtual transports drop a message that matches no binding, without a word."""
    if not exchange or not isinstance(channel, virtual.Channel):
        return True
    return bool(channel.typeof(exchange).type == "fanout" or channel._lookup(exchange, routing_key))


def is_expiring(channel: object, queue: str) -> bool:
    """Whether Redis's channel follows each push to this queue with further commands."""
    return queue in getattr(channel, "_expires", ())


def encode_amqp_properties(
    headers: Mapping[str, object], properties: Mapping[str, object]
) -> bytes:
    """Raises for what AMQP cannot carry. In a publish, that would leave a frame half written."""
    message = amqp.Message(application_headers=headers, **properties)
    return bytes(message._serialize_properties())


def stop_waiting_for_each_confirm(channel: object) -> None:
    """Undo `confirm_publish` on a channel of our own, whose confirms we await in batches."""
    vars(channel).pop("basic_publish", None)


_parents_sockets: list[object] = []


def forget_sockets(connection: Connection) -> None:
    """After a fork, make a connection reconnect. Closing it would end the parent's session."""
    _parents_sockets.append(dict(vars(connection)))
    connection._connection = connection._default_channel = connection._transport = None
