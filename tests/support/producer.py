"""A long-lived process of the project, which runs the functions that a test gives it."""

import pickle
import signal
import socket
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tests.support import shipping
from tests.support.process import Process

CALL_TIMEOUT = 60.0


class ProducerDied(Exception):
    """The producer ended before the function returned."""


class ProducerTraceback(Exception):
    """The cause of an exception from a producer: where it was raised over there."""


class Producer(Process):
    def __init__(
        self, log: Path, *, gevent: bool = False, python: str = sys.executable, **popen_options: Any
    ) -> None:
        patch = ["-m", "gevent.monkey", "--module"] if gevent else ["-m"]
        super().__init__([python, *patch, "tests.project.producer"], log, **popen_options)
        self._connection: Connection | None = None
        self._busy = False

    def start(self) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self._popen_options["pass_fds"] = [theirs.fileno()]
            self._popen_options["env"]["TEST_PRODUCER_SOCKET"] = str(theirs.fileno())
            super().start()
            self._connection = Connection(ours.detach())
        self._busy = False

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return what the function returns in the producer, or raise what it raises."""
        __tracebackhide__ = True
        self.begin(function, *args, **kwargs)
        return self.result()

    def begin(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Like `run`, without waiting for the `result`. A dead producer is started again."""
        if not self.running:
            self.start()
        if self._busy:
            raise RuntimeError(f"{self.name} is busy: take its result(), or start another producer")
        self._connection.send_bytes(shipping.dumps((function, args, kwargs)))
        self._busy = True

    def result(self, timeout: float = CALL_TIMEOUT) -> Any:
        __tracebackhide__ = True
        if not self._connection.poll(timeout):
            self.send_signal(signal.SIGUSR1)  # It logs each thread's stack.
            raise AssertionError(f"{self.name} did not return within {timeout:g}s")
        self._busy = False
        try:
            value, traceback = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionResetError):
            raise ProducerDied(f"{self.name} exited with {self.wait()}") from None
        if traceback:
            raise value from ProducerTraceback(f"\n{traceback}")
        return value
