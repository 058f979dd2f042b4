"""Publishing on one connection, through kombu's producer. Each kind of broker has a subclass."""

from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from decimal import Decimal
from inspect import signature
from math import inf
from time import monotonic
from typing import NamedTuple

from kombu import Connection, Exchange, Producer, Queue
from kombu.exceptions import ChannelError

from celery_safeguards.compat.kombu import has_route
from celery_safeguards.db.rows import random_id
from celery_safeguards.message import HEADER, Message, load_declaration

#: Begins a token that is the instant of its making. Every other marker is all hexadecimal.
TOKEN_PREFIX = "t"

#: Seconds between two checks that a name is still shown in the broker.
ATTEND_EVERY = 10

# As a message's properties, these names would be taken for options of `publish`.
_OPTIONS = signature(Producer.publish).parameters.keys() - {"delivery_mode"}


class Unroutable(Exception):
    def __init__(self, message: Message) -> None:
        super().__init__(
            f"no queue is bound to exchange {message.exchange!r} with key {message.routing_key!r}"
        )


class PartlyRefused(Exception):
    """One of a message's queues has declined it. Any others may have taken it."""


@dataclass(slots=True)
class PublishResult:
    """What has become of a batch so far, by position. One thread fills it while another watches."""

    sent: list[int] = field(default_factory=list)
    refused: list[tuple[int, Exception]] = field(default_factory=list)
    #: The positions that were handed to kombu. Of those with no outcome, the broker may have any.
    tried: set[int] = field(default_factory=set)
    #: Why the broker could not be reached, if so.
    outage: Exception | None = None
    #: On the monotonic clock: when the last step was made, and after when no message is tried.
    progressed_at: float = field(default_factory=monotonic)
    deadline: float = inf

    def unsettled(self, count: int) -> list[int]:
        """The positions, in a batch of this many, that were neither sent nor refused."""
        if len(self.sent) == count:
            return []
        settled = {*self.sent, *(position for position, _ in self.refused)}
        return [position for position in range(count) if position not in settled]

    def until_deadline(self, positions: Sequence[int]) -> Iterator[int]:
        for position in positions:
            self.progressed_at = monotonic()
            self.tried.add(position)  # First, or a thread that moves the deadline could miss it.
            if self.progressed_at > self.deadline:
                self.tried.remove(position)
                return
            yield position


class Survey(NamedTuple):
    """A look at a queue."""

    is_empty: bool
    #: The token of the next tracked message of each priority. None unless all of them are known.
    next_tokens: Sequence[int] | None = None
    #: 0 where the broker does not count them.
    consumers: int = 0


class Loss(NamedTuple):
    """The broker may have lost what was sent between so many seconds ago, and so many."""

    longest_ago: float
    latest_ago: float


class Transport:
    #: Whether `exchange_markers` is there.
    keeps_markers = False
    #: Whether `attend` and `is_attended` are.
    shows_presence = False

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.channel = connection.default_channel
        self.producer = Producer(self.channel, auto_declare=False)
        self.declared: set[str] = set()

    @staticmethod
    def check(message: Message) -> None:
        """Raise, with no connection, if the broker's protocol cannot carry the message."""

    def is_outage(self, error: Exception) -> bool:
        """Whether an error is no fault of the message in hand."""
        return isinstance(error, (OSError, *self.connection.connection_errors))

    def probe(self) -> bool:
        """Raise if the broker takes no message, and return False if there is no telling."""
        return False

    def exchange_markers(self, ours: Set[str], wanted: Set[str]) -> tuple[str, Set[str]]:
        """Store these markers. Returns the broker's token, and at least the wanted that it has."""
        raise NotImplementedError

    def attend(self, name: str, is_wanted: Callable[[], bool]) -> None:
        """Show a name in the broker for as long as this connection lasts, and it is wanted."""
        raise NotImplementedError

    def is_attended(self, name: str) -> bool:
        raise NotImplementedError

    def survey(self, queue: str) -> Survey:
        try:
            return Survey(not self.channel.queue_declare(queue, passive=True).message_count)
        except ChannelError:
            return Survey(is_empty=True)

    def tokens_in(self, queue: str) -> set[int]:
        """Those of a queue's messages, if the broker lets us read them."""
        return set()

    def unacked_tokens(self) -> set[int]:
        """Those of the messages that consumers hold, likewise."""
        return set()

    def restore(self, tokens: Set[int]) -> Set[int]:
        """Their consumer has gone. Returns those that the broker will soon deliver again."""
        return set()

    def is_being_swept(self, namespace: str) -> bool:
        """Whether revoked messages may have been taken out, whose rows have not ended yet."""
        return False

    def losses(self) -> list[Loss]:
        """The signs that the broker has lost data, the latest last."""
        return []

    @staticmethod
    def max_lost_unseen(idle_slots: int, prefetch: int) -> int:
        """How many messages a busy worker can take with it that it had not yet reported."""
        return idle_slots + prefetch + 1

    def send(self, messages: Sequence[Message], result: PublishResult) -> None:
        """Publish in order, and note each outcome. Raises only for an outage."""
        self.send_each(messages, range(len(messages)), result)

    def send_each(
        self, messages: Sequence[Message], positions: Sequence[int], result: PublishResult
    ) -> None:
        for position in result.until_deadline(positions):
            message = messages[position]
            try:
                self.declare(message)
                if not has_route(self.channel, message.exchange, message.routing_key):
                    self.declared.clear()
                    raise Unroutable(message)
                self.publish(message, headers_of(message))
            except Exception as error:
                self.refuse(position, error, result)
            else:
                result.sent.append(position)

    def refuse(self, position: int, error: Exception, result: PublishResult) -> None:
        if self.is_outage(error):
            raise error
        result.refused.append((position, error))

    def announce(self, event: Message) -> None:
        """Publish a monitoring event, which nobody need be listening for."""
        self.declare(event)
        self.publish(event, event.headers)

    def declare(self, message: Message) -> None:
        for declaration in message.declare:
            if declaration not in self.declared:
                entity = load_declaration(declaration)
                self.declare_entity(entity)
                if entity.can_cache_declaration:
                    self.declared.add(declaration)

    def declare_entity(self, entity: Queue | Exchange) -> None:
        entity.declare(channel=self.channel)

    def publish(
        self,
        message: Message,
        headers: dict[str, object],
        producer: Producer | None = None,
        mandatory: bool = False,
    ) -> None:
        properties = {k: v for k, v in message.properties.items() if k not in _OPTIONS}
        if (milliseconds := message.properties.get("expiration")) is not None:
            properties["expiration"] = Decimal(milliseconds) / 1000
        (producer or self.producer).publish(
            message.body,
            content_type=message.content_type,
            content_encoding=message.content_encoding,
            headers=headers,
            priority=message.priority,
            exchange=message.exchange,
            routing_key=message.routing_key,
            mandatory=mandatory,
            **properties,
        )


def headers_of(message: Message) -> dict[str, object]:
    """Celery's headers and ours, for one publication of the message."""
    if message.header.once is not None:
        message.header.copy = random_id()
    return {**message.headers, HEADER: message.header.dump()}
