import contextlib
from typing import TypeVar

from tests.support.servers.base import Server

S = TypeVar("S", bound=Server)


class SharedServers(contextlib.ExitStack):
    """One server of each kind, started at first use, and again if a test left it down."""

    def __init__(self) -> None:
        super().__init__()
        self._servers: dict[type[Server], Server] = {}

    def get(self, kind: type[S]) -> S:
        if kind not in self._servers:
            self._servers[kind] = self.enter_context(kind())
        elif not self._servers[kind].running:
            self._servers[kind].start()
        return self._servers[kind]
