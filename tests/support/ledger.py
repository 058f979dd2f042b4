"""What really ran, in an append-only file that needs neither the database nor the broker."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from tests.support.waiting import TIMEOUT, wait_until


class Entry(SimpleNamespace):
    """Has `event`, `pid`, `time` and the recorded fields as attributes."""


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._entries: list[Entry] = []
        self._offset = 0
        path.touch()

    def record(self, event: str, /, **fields: Any) -> None:
        """Append an entry. A value that JSON cannot hold is recorded as its `repr`."""
        entry = {"event": event, "pid": os.getpid(), "time": time.time(), **fields}
        # One unbuffered append: entries never interleave, and they survive `kill -9`.
        with self.path.open("ab", buffering=0) as file:
            file.write(json.dumps(entry, default=repr).encode() + b"\n")

    def entries(self, event: str | None = None, /, **fields: Any) -> list[Entry]:
        """The entries so far with this event and these fields, oldest first."""
        self._read_new_entries()
        wanted = fields if event is None else {"event": event, **fields}
        return [entry for entry in self._entries if wanted.items() <= vars(entry).items()]

    def count(self, event: str | None = None, /, **fields: Any) -> int:
        return len(self.entries(event, **fields))

    def values(self, event: str, field: str = "value", /, **fields: Any) -> list[Any]:
        return [getattr(entry, field) for entry in self.entries(event, **fields)]

    def wait_for(
        self, event: str, /, count: int = 1, *, timeout: float = TIMEOUT, **fields: Any
    ) -> list[Entry]:
        """Wait for at least `count` matching entries, and return all that match."""
        __tracebackhide__ = True
        wait_until(
            lambda: self.count(event, **fields) >= count,
            f"{count} of {event!r} {fields or ''} in the ledger",
            timeout=timeout,
            show=lambda: f"{self.count(event, **fields)}. The ledger ends with:\n{self.tail()}",
        )
        return self.entries(event, **fields)

    def tail(self, count: int = 30) -> str:
        return "\n".join(str(vars(entry)) for entry in self.entries()[-count:])

    def _read_new_entries(self) -> None:
        with self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._entries.append(Entry(**json.loads(line)))
                self._offset += len(line)
