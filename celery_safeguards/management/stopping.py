"""SIGTERM and Ctrl-C, as a request to stop at the next good moment."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, current_thread, main_thread


@contextmanager
def stop_requests() -> Iterator[Event]:
    """The event is set at the first signal. A second one acts as it did before."""
    requested = Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if current_thread() is main_thread() else ()
    before = {number: signal.getsignal(number) for number in numbers}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def on_signal(*_: object) -> None:
        requested.set()
        restore()

    for number in numbers:
        signal.signal(number, on_signal)
    try:
        yield requested
    finally:
        restore()
