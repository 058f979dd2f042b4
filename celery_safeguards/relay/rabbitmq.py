"""RabbitMQ: a message counts as sent once the broker has routed and confirmed it."""

from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import amqp
from amqp.exceptions import (
    AccessRefused,
    AMQPError,
    ChannelError,
    MessageNacked,
    PreconditionFailed,
)
from kombu import Connection

from celery_safeguards.message import Message
from celery_safeguards.relay.transport import TIME_PER_BATCH, Link, Report, Unanswered, Unroutable

#: Bytes that every broker takes, whatever its `max_message_size` and `frame_max`.
SURELY_SMALL = 4000
LONGEST_KEY = 255


class RabbitMQLink(Link):
    @staticmethod
    def check(message: Message) -> None:
        amqp.Message(application_headers=message.headers)._serialize_properties()

    def options(self, template: Connection, timeout: float) -> dict[str, Any]:
        return {"confirm_publish": False}  # It would wait for each confirm in turn.

    def open(self) -> None:
        self.connection.connection.sock.settimeout(self.timeout)
        # A refused declaration closes its channel, so messages have another.
        super().open()
        self._is_blocked = False
        self.connection.connection.on_blocked = self._on_blocked
        #: For each exchange, the size of the largest message that it has been seen to take.
        self._proven: dict[str, int] = {}
        self._unconfirmed: dict[int, tuple[int, Message] | None] = {}
        self._returned: list[tuple[str, str, str | None]] = []
        self._report = Report()
        self._open_confirmed_channel()

    def _open_confirmed_channel(self) -> None:
        self._confirmed = self.connection.channel()
        self._confirmed.confirm_select()
        self._last_tag = 0
        self._confirmed.events["basic_ack"].add(self._on_ack)
        self._confirmed.events["basic_nack"].add(self._on_nack)
        self._confirmed.events["basic_return"].add(self._on_return)

    def probe(self, patience: float) -> bool:
        # Under a memory or disk alarm, a connection is blocked only once it has published.
        for _ in range(2):
            self._unconfirmed[self._next_tag()] = None
            self._confirmed.basic_publish(amqp.Message(""), exchange="", routing_key="")
        # The broker does not see a blocked connection close, so one for each probe would pile up.
        deadline = monotonic() + patience
        while self._unconfirmed:
            try:
                self._await_confirms()
            except Unanswered:
                if not self._is_blocked or monotonic() > deadline:
                    raise
        return True

    def declare_entity(self, entity: Any) -> None:
        # It exists in another form, or is not ours to declare. Routing will tell if that matters.
        with suppress(PreconditionFailed, AccessRefused):
            super().declare_entity(entity)

    def send(self, messages: Sequence[Message], report: Report) -> None:
        self._report = report
        self._send(list(enumerate(messages)))
        # The queue may have been deleted since we declared it.
        if unrouted := [entry for entry in report.refused if isinstance(entry[1], Unroutable)]:
            report.refused = [e for e in report.refused if not isinstance(e[1], Unroutable)]
            self.declared.clear()
            self._send([(position, messages[position]) for position, _ in unrouted])

    def _send(self, entries: list[tuple[int, Message]]) -> None:
        deadline = monotonic() + TIME_PER_BATCH
        for position, message in entries:
            if self._is_declared(position, message):
                self._publish_confirmed(position, message)
            if monotonic() > deadline:
                break
        self._await_confirms()

    def _is_declared(self, position: int, message: Message) -> bool:
        if self.declared.issuperset(message.declare):
            return True
        self._await_confirms()
        try:
            self.declare(message)
        except Exception as error:
            self.refuse(position, error, self._report)
            return False
        return True

    def _publish_confirmed(self, position: int, message: Message) -> None:
        try:
            prepared = self.prepare(message)
            # These fail here, and not with a frame half written.
            size = len(prepared._serialize_properties()) + len(message.body)
            if max(len(message.exchange.encode()), len(message.routing_key.encode())) > LONGEST_KEY:
                raise ValueError(f"AMQP allows {LONGEST_KEY} bytes for an exchange or routing key")
        except Exception as error:
            self.refuse(position, error, self._report)
            return
        # One that is too big, or not allowed, closes the channel. The confirms of those before it
        # would go too, and they would be sent twice. So one that may do that goes alone.
        is_risky = size > self._proven.get(message.exchange, -1) or "user_id" in message.properties
        if is_risky:
            self._await_confirms()
        self._write(message, prepared)
        self._unconfirmed[self._next_tag()] = (position, message)
        if is_risky:
            self._await_confirms()
            if self._report.sent[-1:] == [position]:
                self._proven[message.exchange] = max(size, SURELY_SMALL)

    def _write(self, message: Message, prepared: Any) -> None:
        # The delayed-message exchange returns each message as unroutable, and delivers it too.
        is_delayed = message.exchange and "x-delay" in message.headers
        try:
            self._confirmed.basic_publish(
                prepared, message.exchange, message.routing_key, mandatory=not is_delayed
            )
        except AMQPError as error:
            # The broker has stopped reading. It may yet take the whole messages before this one.
            if isinstance(error.__context__, TimeoutError) and self._unconfirmed:
                raise Unanswered from None
            raise

    def _next_tag(self) -> int:
        self._last_tag += 1
        return self._last_tag

    def await_answers(self, report: Report, timeout: float) -> None:
        self._report = report
        self._await_confirms(timeout)

    def _await_confirms(self, timeout: float | None = None) -> None:
        try:
            while self._unconfirmed:
                self.connection.drain_events(timeout=timeout or self.timeout)
        except TimeoutError:
            raise Unanswered from None
        except ChannelError as error:
            self._refuse_settled(self._last_tag, True, error)
            self._returned.clear()
            self._proven.clear()
            self._confirmed.close()
            self._open_confirmed_channel()

    def _on_blocked(self, reason: str) -> None:
        self._is_blocked = True

    def _on_return(self, error: Exception, exchange: str, routing_key: str, message: Any) -> None:
        self._returned.append((exchange, routing_key, message.properties.get("correlation_id")))

    def _on_ack(self, tag: int, multiple: bool) -> None:
        # RabbitMQ returns an unroutable message, and then confirms it like any other.
        for position, message in self._settled(tag, multiple):
            name = (message.exchange, message.routing_key, message.properties.get("correlation_id"))
            if name in self._returned:
                self._returned.remove(name)
                self._report.refused.append((position, Unroutable(message)))
            else:
                self._report.sent.append(position)

    def _on_nack(self, tag: int, multiple: bool) -> None:
        error = MessageNacked("the broker declined it; the queue may be full")
        self._refuse_settled(tag, multiple, error)

    def _refuse_settled(self, tag: int, multiple: bool, error: Exception) -> None:
        self._report.refused.extend((at, error) for at, _ in self._settled(tag, multiple))

    def _settled(self, tag: int, multiple: bool) -> list[tuple[int, Message]]:
        tags = [t for t in self._unconfirmed if t <= tag] if multiple else [tag]
        return [entry for t in tags if (entry := self._unconfirmed.pop(t, None))]
