"""Holding messages unacked without starving the worker, and acking them from another thread."""

import socket
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from threading import Lock

import kombu

from celery_safeguards.compat import consumer as compat
from celery_safeguards.utils.protocols import Consumer

#: How far the prefetch count is raised, at most, to make up for held messages.
MAX_EXTRA = 1000
MAX_EXTRA_BYTES = 8 * 2**20
#: Seconds. Long, since brokers count each such return towards their delivery limit.
REQUEUE_AFTER = 30


class Acks:
    """For one connection to the broker."""

    def __init__(self, consumer: Consumer) -> None:
        self._consumer, self._qos, self._hub = consumer, consumer.qos, consumer.hub
        self._is_amqp = compat.is_amqp(consumer)
        self._can_raise_prefetch = not compat.has_fixed_prefetch(consumer)
        self._to_ack: deque[kombu.Message] = deque()
        self._is_closed = False
        self._lock = Lock()
        # A held message has either an extra slot in the prefetch window, or one of the worker's.
        self._extra: dict[kombu.Message, int] = {}
        self._extra_bytes = 0
        self._using_prefetch: set[kombu.Message] = set()
        if self._hub:
            # Before kombu 5.7, `call_soon` does not wake the loop.
            self._wake_writer, self._wake_reader = socket.socketpair()
            self._wake_writer.setblocking(False)
            self._hub.add_reader(self._wake_reader, self._on_wake)

    def hold(self, delivery: kombu.Message) -> None:
        """Unacked messages fill the prefetch window, so widen it for known tasks."""
        with self._lock:
            if delivery in self._extra or delivery in self._using_prefetch:
                return
            if self._raise_prefetch():
                self._extra[delivery] = len(delivery.body)
                self._extra_bytes += len(delivery.body)
            else:
                self._using_prefetch.add(delivery)

    def _raise_prefetch(self) -> bool:
        is_at_limit = len(self._extra) >= MAX_EXTRA or self._extra_bytes >= MAX_EXTRA_BYTES
        if is_at_limit or not self._can_raise_prefetch:
            return False
        before = self._qos.value
        return bool(self._qos.increment_eventually() > before)

    def has_room(self) -> bool:
        """Whether more messages can arrive while these are held."""
        return not self._using_prefetch

    def is_crowded(self) -> bool:
        """Whether the messages that we hold keep known tasks from the worker."""
        return 2 * len(self._using_prefetch) >= max(compat.configured_prefetch(self._consumer), 1)

    def ack_soon(self, deliveries: Iterable[kombu.Message]) -> None:
        """Any thread may call this."""
        self._to_ack.extend(deliveries)
        if self._hub:
            with suppress(OSError):
                self._wake_writer.send(b"!")
        else:
            self.flush()  # With no event loop, Celery too acks from whichever thread it is in.

    def _on_wake(self) -> None:
        self._wake_reader.recv(4096)
        self.flush(on_loop=True)

    def flush(self, *, on_loop: bool = False) -> None:
        deliveries: list[kombu.Message] = []
        with suppress(IndexError):
            while True:
                deliveries.append(self._to_ack.popleft())
        self._release(deliveries)
        try:
            # First, or RabbitMQ would fill each freed slot with a task that others could run.
            if on_loop and self._is_amqp:
                self._qos.update()
        finally:
            for delivery in deliveries:
                # If the connection is gone, it is delivered again, and storing twice is harmless.
                with suppress(Exception):
                    delivery.ack()

    def requeue_later(self, delivery: kombu.Message) -> None:
        """Hold a message for a while, and then give it back to the broker untouched."""
        self._consumer.timer.call_after(REQUEUE_AFTER, self._requeue, (delivery,))
        self.hold(delivery)

    def _requeue(self, delivery: kombu.Message) -> None:
        # After a reconnect the broker has it back already, and it would be doubled.
        if not self._is_closed:
            self._release([delivery])
            with suppress(Exception):  # A lost connection returns it too.
                delivery.requeue()

    def _release(self, deliveries: Sequence[kombu.Message]) -> None:
        """Undo `hold`."""
        with self._lock:
            self._using_prefetch.difference_update(deliveries)
            sizes = [self._extra.pop(each) for each in deliveries if each in self._extra]
            self._extra_bytes -= sum(sizes)
            # After a reconnect Celery resets the count, and the extra slots are gone already.
            surplus = self._qos.value - compat.configured_prefetch(self._consumer)
            self._qos.decrement_eventually(max(min(len(sizes), surplus), 0))

    def close(self) -> None:
        if self._hub and not self._is_closed:
            self._hub.remove(self._wake_reader)
            self._wake_writer.close()
            self._wake_reader.close()
        self._is_closed = True
