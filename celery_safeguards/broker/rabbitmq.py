"""RabbitMQ: a message counts as sent once the broker has routed and confirmed it."""

from collections.abc import Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

from amqp.exceptions import AccessRefused, ChannelError, MessageNacked, PreconditionFailed
from kombu import Connection, Exchange

from celery_safeguards.broker.link import TIME_PER_BATCH, Link, Report, Unroutable
from celery_safeguards.message import Message

# An oversized message closes the channel, and with it the confirms of those before it.
SENT_ALONE_FROM = 2**20


class RabbitMQLink(Link):
    probe_is_proof = True

    def options(self, template: Connection, timeout: float) -> dict[str, Any]:
        return {"confirm_publish": False}  # It would wait for each confirm in turn.

    def open(self) -> None:
        self.connection.connection.sock.settimeout(self.timeout)
        # A refused declaration closes its channel, so messages have another.
        super().open()
        self._exchanges = {""}
        self._unconfirmed: dict[int, tuple[int, Message]] = {}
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

    def probe(self) -> None:
        # Under a memory or disk alarm, only a connection that publishes is blocked.
        self.channel.basic_publish(self.channel.prepare_message(""), exchange="", routing_key="")
        self.channel.basic_qos(0, 0, False)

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
        try:
            for position, message in entries:
                is_large = len(message.body) >= SENT_ALONE_FROM
                if is_large:
                    self._await_confirms()
                if self._is_addressable(position, message):
                    self._publish_confirmed(position, message)
                if is_large:
                    self._await_confirms()
                if monotonic() > deadline:
                    break
            self._await_confirms()
        except ChannelError as error:
            self._report.refused.extend((at, error) for at, _ in self._unconfirmed.values())
            self._unconfirmed.clear()
            self._exchanges = {""}
            self._confirmed.close()
            self._open_confirmed_channel()

    def _is_addressable(self, position: int, message: Message) -> bool:
        if message.exchange in self._exchanges and self.declared.issuperset(message.declare):
            return True
        self._await_confirms()
        try:
            self.declare(message)
            if message.exchange not in self._exchanges:
                Exchange(message.exchange).declare(passive=True, channel=self.channel)
        except self.outages:
            raise
        except Exception as error:
            self._report.refused.append((position, error))
            return False
        self._exchanges.add(message.exchange)
        return True

    def _publish_confirmed(self, position: int, message: Message) -> None:
        try:
            prepared = self.prepare(message)
            prepared._serialize_properties()  # Fails before a frame is half written.
        except Exception as error:
            self._report.refused.append((position, error))
            return
        self._last_tag += 1
        self._unconfirmed[self._last_tag] = (position, message)
        self._confirmed.basic_publish(
            prepared, exchange=message.exchange, routing_key=message.routing_key, mandatory=True
        )

    def _await_confirms(self) -> None:
        while self._unconfirmed:
            self.connection.drain_events(timeout=self.timeout)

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
        self._report.refused.extend((at, error) for at, _ in self._settled(tag, multiple))

    def _settled(self, tag: int, multiple: bool) -> list[tuple[int, Message]]:
        tags = [t for t in self._unconfirmed if t <= tag] if multiple else [tag]
        return [self._unconfirmed.pop(t) for t in tags if t in self._unconfirmed]
