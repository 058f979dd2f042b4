"""One connection to a broker of any kind."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from socket import getdefaulttimeout
from time import monotonic
from typing import Any, TypeAlias, TypeVar

from celery.exceptions import SoftTimeLimitExceeded
from kombu import Connection

from celery_safeguards.db.rows import random_id
from celery_safeguards.message import HEADER, Message, load_declaration

T = TypeVar("T")
#: Waits for so many seconds at most, and gives the further positions that were sent.
AwaitLate: TypeAlias = Callable[[float], list[int]]

#: Seconds after which a link starts on no further message, so that a lease is not outlasted.
TIME_PER_BATCH = 1


class Unroutable(Exception):
    def __init__(self, message: Message) -> None:
        super().__init__(
            f"no queue is bound to exchange {message.exchange!r} with key {message.routing_key!r}"
        )


class Unanswered(TimeoutError):
    """The broker has been sent whole messages, and may yet say that it took them."""

    def __init__(self) -> None:
        super().__init__("the broker did not answer in time")


@dataclass(slots=True)
class Report:
    """What became of a batch, by position. A message in neither list may be tried again."""

    sent: list[int] = field(default_factory=list)
    refused: list[tuple[int, Exception]] = field(default_factory=list)
    #: Why the broker could not be reached, if so.
    outage: Exception | None = None
    #: Set if the outage began with answers outstanding.
    await_late: AwaitLate | None = None

    def left_open(self, batch: Sequence[T]) -> list[T]:
        if len(self.sent) == len(batch):
            return []
        settled = {*self.sent, *(position for position, _ in self.refused)}
        return [item for position, item in enumerate(batch) if position not in settled]


class Link:
    def __init__(self, template: Connection, timeout: float) -> None:
        options = {**template.transport_options, **self.options(template, timeout)}
        self.connection = template.clone(connect_timeout=timeout, transport_options=options)
        self.timeout = timeout
        self.declared: set[str] = set()
        try:
            failovers = max(len(self.connection.alt) - 1, 0)
            self.connection.ensure_connection(max_retries=failovers, interval_start=0)
            self.open()
        except BaseException:
            self.close()
            raise

    @staticmethod
    def check(message: Message) -> None:
        """Raise, with no connection, if the broker's protocol cannot carry the message."""

    def ends_link(self, error: Exception) -> bool:
        """Whether an error is no fault of the message in hand."""
        return isinstance(
            error, (OSError, SoftTimeLimitExceeded, *self.connection.connection_errors)
        )

    def refuse(self, position: int, error: Exception, report: Report) -> None:
        if self.ends_link(error):
            raise error
        report.refused.append((position, error))

    def options(self, template: Connection, timeout: float) -> dict[str, Any]:
        """The transport options that make calls time out."""
        return {}

    def open(self) -> None:
        self.channel = self.connection.default_channel

    def close(self) -> None:
        with suppress(Exception):
            self.connection.collect(getdefaulttimeout())  # It sets that for the whole process.

    def probe(self, patience: float) -> bool:
        """Raise if the broker takes no message, and return False if there is no telling.

        If it says "later", wait `patience` seconds.
        """
        return False

    def send(self, messages: Sequence[Message], report: Report) -> None:
        """Publish in order, noting each outcome. Raises only if the link is of no further use."""
        deadline = monotonic() + TIME_PER_BATCH
        for position, message in enumerate(messages):
            try:
                self.declare(message)
                self._require_route(message)
                self.publish(message, self.prepare(message))
            except Exception as error:
                self.refuse(position, error, report)
            else:
                report.sent.append(position)
            if monotonic() > deadline:
                return

    def await_answers(self, report: Report, timeout: float) -> None:
        """Note the outcomes that are outstanding. May be called again after `Unanswered`."""

    def finish_late(self, patience: float) -> list[int]:
        """Wait for what is `Unanswered`, and close. Returns the positions that were sent."""
        report = Report()
        try:
            with suppress(Exception):
                if patience:
                    self.await_answers(report, patience)
        finally:
            self.close()
        return report.sent

    def announce(self, event: Message) -> None:
        """Publish a monitoring event, which nobody need be listening for."""
        self.declare(event)
        self.publish(event, self._encode(event, event.headers))

    def declare(self, message: Message) -> None:
        for declaration in message.declare:
            if declaration not in self.declared:
                entity = load_declaration(declaration)
                self.declare_entity(entity)
                if entity.can_cache_declaration:
                    self.declared.add(declaration)

    def declare_entity(self, entity: Any) -> None:
        entity.declare(channel=self.channel)

    def prepare(self, message: Message) -> Any:
        if message.header.once is not None:
            message.header.copy = random_id()
        return self._encode(message, {**message.headers, HEADER: message.header.dump()})

    def _encode(self, message: Message, headers: dict[str, Any]) -> Any:
        return self.channel.prepare_message(
            message.body,
            message.priority,
            message.content_type,
            message.content_encoding,
            headers,
            dict(message.properties),
        )

    def publish(self, message: Message, prepared: Any) -> None:
        self.channel.basic_publish(
            prepared, exchange=message.exchange, routing_key=message.routing_key
        )

    def _require_route(self, message: Message) -> None:
        # kombu's virtual transports drop a message that matches no binding, without a word.
        if (
            message.exchange
            and self.channel.typeof(message.exchange).type != "fanout"
            and not self.channel._lookup(message.exchange, message.routing_key)
        ):
            self.declared.clear()
            raise Unroutable(message)
