"""Holding messages unacked without starving the worker, and acking them from another thread."""

import socket
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from threading import Lock
from typing import Any

from celery_safeguards.worker.arrival import Arrival

MOST_HELD = 1000
MOST_HELD_BYTES = 8 * 2**20


class Acks:
    def __init__(self, consumer: Any) -> None:
        self._consumer, self._qos, self._hub = consumer, consumer.qos, consumer.hub
        self._is_pushed = consumer.connection.transport.driver_type == "amqp"
        # With quorum queues, a consumer's window is fixed once it has started.
        self._can_widen = not self._is_pushed or getattr(consumer, "qos_global", None) is not False
        self._ready: deque[Arrival] = deque()
        self._counting = Lock()
        self._credited = self._credited_bytes = self._uncredited = 0
        if self._hub:
            # Before kombu 5.7, `call_soon` does not wake the loop.
            self._bell, self._ear = socket.socketpair()
            self._bell.setblocking(False)
            self._hub.add_reader(self._ear, self._on_bell)

    def hold(self, arrival: Arrival) -> None:
        """Unacked messages fill the prefetch window, so widen it for known tasks."""
        with self._counting:
            has_room = self._credited < MOST_HELD and self._credited_bytes < MOST_HELD_BYTES
            if self._can_widen and has_room:
                before = self._qos.value
                arrival.has_credit = self._qos.increment_eventually() > before
            self._count(arrival, 1)

    def has_room(self) -> bool:
        """Whether more messages can arrive while these are held."""
        return not self._uncredited

    def is_crowded(self) -> bool:
        """Whether the messages that we hold keep known tasks from the worker."""
        return bool(2 * self._uncredited >= max(self._consumer.initial_prefetch_count, 1))

    def settle(self, arrivals: Iterable[Arrival]) -> None:
        """Ack soon. Any thread may call this."""
        self._ready.extend(arrivals)
        if self._hub:
            with suppress(OSError):
                self._bell.send(b"!")
        else:
            self.flush()  # With no event loop, Celery too acks from whichever thread it is in.

    def _on_bell(self) -> None:
        self._ear.recv(4096)
        self.flush(on_loop=True)

    def flush(self, *, on_loop: bool = False) -> None:
        arrivals: list[Arrival] = []
        with suppress(IndexError):
            while True:
                arrivals.append(self._ready.popleft())
        self._narrow(arrivals)
        try:
            # First, or RabbitMQ would fill each freed place with a task that others could run.
            if on_loop and self._is_pushed:
                self._qos.update()
        finally:
            for arrival in arrivals:
                # If the connection is gone, it is delivered again, and storing twice is harmless.
                with suppress(Exception):
                    arrival.delivery.ack()

    def _narrow(self, arrivals: Sequence[Arrival]) -> None:
        with self._counting:
            for arrival in arrivals:
                self._count(arrival, -1)
            # After a reconnect Celery resets the window, and our credit is gone already.
            surplus = self._qos.value - self._consumer.initial_prefetch_count
            credit = sum(arrival.has_credit for arrival in arrivals)
            self._qos.decrement_eventually(max(min(credit, surplus), 0))

    def _count(self, arrival: Arrival, sign: int) -> None:
        if arrival.has_credit:
            self._credited += sign
            self._credited_bytes += sign * len(arrival.message.body)
        else:
            self._uncredited += sign

    def close(self) -> None:
        if self._hub and self._ear.fileno() >= 0:
            self._hub.remove(self._ear)
            self._bell.close()
            self._ear.close()
