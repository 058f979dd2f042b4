"""kombu has no way to look into a Redis queue without consuming it."""

import json
from collections.abc import Collection
from typing import Any

import kombu
from kombu.utils import json as kombu_json

from celery_safeguards.compat import patches

#: kombu adds this to an entry that it puts back on its list.
RESTORED_MARK = b'"redelivered": true'
CHANNEL_NAMES = (
    "pool",
    "global_keyprefix",
    "priority_steps",
    "_q_for_pri",
    "Message",
    "unacked_key",
)


def is_kombu_redis(broker: kombu.Connection) -> bool:
    """Other transports say `driver_type = "redis"` too, but store their queues in other ways."""
    # By name, since importing kombu's module would import redis-py.
    channel = getattr(broker.get_transport_cls(), "Channel", None)
    return getattr(channel, "__module__", None) == "kombu.transport.redis"


class RedisChannel:
    """Where kombu's Redis channel keeps a queue, and in what form."""

    def __init__(self, broker: kombu.Connection) -> None:
        self._channel = broker.default_channel
        #: For a client of our own. kombu's client prefixes the keys of only some commands.
        self.pool = self._channel.pool
        self.prefix: str = self._channel.global_keyprefix
        #: A hash of the messages that consumers hold, by delivery tag.
        self.unacked_key: str = self.prefix + self._channel.unacked_key

    def restore(self, tag: str) -> None:
        self._channel.qos.restore_by_tag(tag)

    def lists_of(self, queue: str) -> list[str]:
        """The name of each priority's list, without the prefix."""
        return [self._channel._q_for_pri(queue, step) for step in self._channel.priority_steps]

    def task_name_in(self, entry: bytes) -> str | None:
        """None under protocol 1, which has it in the body."""
        name: str | None = json.loads(entry)["headers"].get("task")
        return name

    def delivery_of(self, entry: bytes, accept: Collection[str]) -> kombu.Message:
        fields = kombu_json.loads(entry)
        if fields["content-type"] not in accept:
            raise ValueError("its content type is not accepted")
        return self._channel.Message(fields, channel=self._channel, accept=accept)


def guard_lost_channel(channel: Any) -> None:
    """kombu 5.7.0 acks and restores a lost connection's messages through it, and so exits.

    They stay in Redis's record of unacked messages, from where they can be restored later.
    """

    def unless_lost(stock: patches.Method, /, *args: object, **kwargs: object) -> object:
        try:
            return stock(*args, **kwargs)
        except AttributeError:
            if getattr(channel.connection, "client", None) is not None:
                raise
            return None

    for name in ("ack", "reject", "restore_unacked"):
        patches.wrap(channel.qos, name, unless_lost)
