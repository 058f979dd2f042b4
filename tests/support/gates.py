"""Gates hold a task or a process at a named point, so that a test can force a race."""

import os
import time
from pathlib import Path
from urllib.parse import quote

from tests.support.waiting import POLL_INTERVAL, TIMEOUT, wait_until


class Gate:
    """Open until it is held. As a context manager, it is released on the way out."""

    def __init__(self, directory: Path, name: str) -> None:
        self.name = name
        self._held = directory / f"gate-{quote(name, safe='')}.held"
        self._arrivals = self._held.with_suffix(".arrivals")

    def hold(self) -> "Gate":
        self._arrivals.write_text("")
        self._held.touch()
        return self

    def release(self) -> None:
        self._held.unlink(missing_ok=True)

    def pass_through(self) -> None:
        """Block while the gate is held."""
        with self._arrivals.open("a") as arrivals:
            arrivals.write(f"{os.getpid()}\n")
        while self._held.exists():
            time.sleep(POLL_INTERVAL)

    def arrivals(self) -> list[int]:
        """The process id of each arrival since the gate was last held."""
        return [int(pid) for pid in self._arrivals.read_text().split()]

    def wait_for_arrival(self, count: int = 1, *, timeout: float = TIMEOUT) -> list[int]:
        __tracebackhide__ = True
        wait_until(
            lambda: len(self.arrivals()) >= count,
            f"{count} arrival(s) at the gate {self.name!r}",
            timeout=timeout,
            show=self.arrivals,
        )
        return self.arrivals()

    def __enter__(self) -> "Gate":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.release()
