"""Holding messages unacked without starving the worker, and acking them from another thread."""

import socket
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from celery_safeguards.requeue.intake import Arrival

MOST_HELD = 1000
MOST_HELD_BYTES = 8 * 2**20


class Acks:
    def __init__(self, consumer: Any) -> None:
        self._qos, self._hub = consumer.qos, consumer.hub
        self._ready: deque[Arrival] = deque()
        self._held = self._held_bytes = 0
        if self._hub:
            # Before kombu 5.7, `call_soon` does not wake the loop.
            self._bell, self._ear = socket.socketpair()
            self._bell.setblocking(False)
            self._hub.add_reader(self._ear, self._on_bell)

    def hold(self, arrival: Arrival) -> None:
        """Unacked messages fill the prefetch window, so widen it for known tasks."""
        if self._held < MOST_HELD and self._held_bytes < MOST_HELD_BYTES:
            with self._qos._mutex:
                before = self._qos.value
                arrival.credit = self._qos.increment_eventually() - before
                if arrival.credit:
                    self._held += 1
                    self._held_bytes += len(arrival.message.body)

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
        self.flush()

    def flush(self) -> None:
        with suppress(IndexError):
            while True:
                self._ack(self._ready.popleft())

    def _ack(self, arrival: Arrival) -> None:
        # If the connection is gone, the broker delivers it again, and storing twice is harmless.
        with suppress(Exception):
            arrival.delivery.ack()
        if arrival.credit:
            with self._qos._mutex:
                self._qos.decrement_eventually()
                self._held -= 1
                self._held_bytes -= len(arrival.message.body)

    def close(self) -> None:
        if self._hub and self._ear.fileno() >= 0:
            self._hub.remove(self._ear)
            self._bell.close()
            self._ear.close()
