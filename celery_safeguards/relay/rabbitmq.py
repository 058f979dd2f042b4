"""RabbitMQ: a message counts as sent once the broker has routed and confirmed it."""

from collections.abc import Callable, Sequence, Set
from contextlib import suppress
from math import ceil, inf
from time import monotonic, time

import amqp
from amqp.exceptions import (
    AccessRefused,
    ChannelError,
    MessageNacked,
    NotFound,
    PreconditionFailed,
    ResourceLocked,
)
from kombu import Connection, Exchange, Producer, Queue

from celery_safeguards import routing
from celery_safeguards.compat.kombu import encode_amqp_properties, stop_waiting_for_each_confirm
from celery_safeguards.message import Message
from celery_safeguards.relay.transport import (
    ATTEND_EVERY,
    PartlyRefused,
    PublishResult,
    Survey,
    Transport,
    Unroutable,
    headers_of,
)
from celery_safeguards.utils.text import digest

#: Bytes that every broker takes, whatever its `max_message_size` and `frame_max`.
SURELY_SMALL = 4000
MAX_KEY_BYTES = 255
MARKER_PREFIX = "celery_safeguards.marker."
#: Headers that name further queues.
_COPY_TO = ("CC", "BCC")


class RabbitMQTransport(Transport):
    """A refused declaration closes its channel, so messages have a channel of their own."""

    keeps_markers = shows_presence = True

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        #: For each exchange, the size of the largest message that it has been seen to take.
        self._proven: dict[str, int] = {}
        self._unconfirmed: dict[int, tuple[int, Message] | None] = {}
        self._returned: list[tuple[str, str, str | None]] = []
        self._result = PublishResult()
        self._open_confirmed_channel()

    @staticmethod
    def check(message: Message) -> None:
        encode_amqp_properties(message.headers, {})

    def _open_confirmed_channel(self) -> None:
        channel = self.connection.channel()
        stop_waiting_for_each_confirm(channel)
        channel.confirm_select()
        channel.events["basic_ack"].add(self._on_ack)
        channel.events["basic_nack"].add(self._on_nack)
        self._confirmed = Producer(channel, auto_declare=False, on_return=self._on_return)
        self._last_tag = 0

    def probe(self) -> bool:
        # Under a memory or disk alarm, a connection is blocked only once it has published.
        for _ in range(2):
            self._unconfirmed[self._next_tag()] = None
            self._confirmed.publish("", routing_key="")
        self._await_confirms()
        return True

    def exchange_markers(self, ours: Set[str], wanted: Set[str]) -> tuple[str, Set[str]]:
        """Each is an exchange. None can hold a value, so the token is from the cluster's name."""
        token = digest(self.connection.connection.server_properties.get("cluster_name"))
        found = set()
        with self.connection.channel() as channel:
            for name in {*ours, token}:
                channel.exchange_declare(
                    MARKER_PREFIX + name, "fanout", durable=True, auto_delete=False
                )
        for name in wanted:
            with self.connection.channel() as channel, suppress(NotFound):
                channel.exchange_declare(MARKER_PREFIX + name, "fanout", passive=True)
                found.add(name)
        return token, found

    def attend(self, name: str, is_wanted: Callable[[], bool]) -> None:
        """An exclusive queue ends with its connection."""
        declared_at = -inf
        while is_wanted():
            if monotonic() - declared_at > ATTEND_EVERY:
                self.channel.queue_declare(name, exclusive=True, auto_delete=False)
                declared_at = monotonic()
            else:
                with suppress(TimeoutError):
                    self.connection.drain_events(timeout=1)

    def is_attended(self, name: str) -> bool:
        try:
            with self.connection.channel() as channel, suppress(ResourceLocked):
                channel.queue_declare(name, passive=True)
        except NotFound:
            return False
        return True

    def survey(self, queue: str) -> Survey:
        with self.connection.channel() as channel:
            try:
                found = channel.queue_declare(queue, passive=True)
            except NotFound:
                return Survey(is_empty=True)
            except (ResourceLocked, AccessRefused):  # There is no telling.
                return Survey(is_empty=False)
        return Survey(not found.message_count, consumers=found.consumer_count)

    def restore(self, tokens: Set[int]) -> Set[int]:
        return tokens  # RabbitMQ has done so itself.

    @staticmethod
    def max_lost_unseen(idle_slots: int, prefetch: int) -> int:
        return idle_slots  # Each is acked a moment before it is claimed.

    def declare_entity(self, entity: Queue | Exchange) -> None:
        # It exists in another form, or is not ours to declare. Routing will tell if that matters.
        with suppress(PreconditionFailed, AccessRefused):
            super().declare_entity(entity)

    def send(self, messages: Sequence[Message], result: PublishResult) -> None:
        self._result = result
        self._send(messages, range(len(messages)))
        # The queue may have been deleted since we declared it.
        if unrouted := [at for at, error in result.refused if isinstance(error, Unroutable)]:
            result.refused = [e for e in result.refused if not isinstance(e[1], Unroutable)]
            self.declared.clear()
            self._send(messages, unrouted)

    def _send(self, messages: Sequence[Message], positions: Sequence[int]) -> None:
        for position in self._result.until_deadline(positions):
            message = messages[position]
            if not self.declared.issuperset(message.declare):
                self._await_confirms()
            try:
                self.declare(message)
                _shorten_delay(message)
                headers = headers_of(message)
                size = _checked_size(message, headers)
            except Exception as error:
                self.refuse(position, error, self._result)
            else:
                self._publish_confirmed(position, message, headers, size)
        self._await_confirms()

    def _publish_confirmed(
        self, position: int, message: Message, headers: dict[str, object], size: int
    ) -> None:
        # One that is too big, or not allowed, closes the channel. The confirms of those before it
        # would go too, and they would be sent twice. So one that may do that goes alone.
        is_risky = size > self._proven.get(message.exchange, -1) or "user_id" in message.properties
        if is_risky:
            self._await_confirms()
        # The delayed-message exchange returns each message as unroutable, and delivers it too.
        is_delayed = message.exchange and "x-delay" in headers
        self.publish(message, headers, self._confirmed, mandatory=not is_delayed)
        self._unconfirmed[self._next_tag()] = (position, message)
        if is_risky:
            self._await_confirms()
            if self._result.sent[-1:] == [position]:
                self._proven[message.exchange] = max(size, SURELY_SMALL)

    def _next_tag(self) -> int:
        self._last_tag += 1
        return self._last_tag

    def _await_confirms(self) -> None:
        try:
            while self._unconfirmed:
                self.connection.drain_events()
                self._result.progressed_at = monotonic()
        except ChannelError as error:
            self._result.refused += [(at, error) for at, _ in self._settled(self._last_tag, True)]
            self._returned.clear()
            self._proven.clear()
            self._confirmed.channel.close()
            self._open_confirmed_channel()

    def _on_return(
        self, error: Exception, exchange: str, routing_key: str, message: amqp.Message
    ) -> None:
        self._returned.append((exchange, routing_key, message.properties.get("correlation_id")))

    def _on_ack(self, tag: int, multiple: bool) -> None:
        # RabbitMQ returns an unroutable message, and then confirms it like any other.
        for position, message in self._settled(tag, multiple):
            name = (message.exchange, message.routing_key, message.properties.get("correlation_id"))
            if name in self._returned:
                self._returned.remove(name)
                self._result.refused.append((position, Unroutable(message)))
            else:
                self._result.sent.append(position)

    def _on_nack(self, tag: int, multiple: bool) -> None:
        for position, message in self._settled(tag, multiple):
            has_one_queue = not message.exchange and message.headers.keys().isdisjoint(_COPY_TO)
            kind = MessageNacked if has_one_queue else PartlyRefused
            error = kind("the broker declined it; the queue may be full")
            self._result.refused.append((position, error))

    def _settled(self, tag: int, multiple: bool) -> list[tuple[int, Message]]:
        tags = [t for t in self._unconfirmed if t <= tag] if multiple else [tag]
        return [entry for t in tags if (entry := self._unconfirmed.pop(t, None))]


def _shorten_delay(message: Message) -> None:
    """The broker counts it from now, not from the call."""
    if message.eta is not None:
        left = ceil(message.eta - time())
        message.routing_key = routing.delayed_at_most(left, message.exchange, message.routing_key)


def _checked_size(message: Message, headers: dict[str, object]) -> int:
    if max(len(message.exchange.encode()), len(message.routing_key.encode())) > MAX_KEY_BYTES:
        raise ValueError(f"AMQP allows {MAX_KEY_BYTES} bytes for an exchange or routing key")
    properties = {**message.properties, "priority": message.priority}
    return len(encode_amqp_properties(headers, properties)) + len(message.body)
