import contextlib
from typing import Any, TypeVar

from tests.support.servers.base import Server

S = TypeVar("S", bound=Server)


class SharedServers(contextlib.ExitStack):
    """One server of each kind, started at first use, and again if a test left it down."""

    def __init__(self, options: dict[type[Server], dict[str, Any]] | None = None) -> None:
        """`options` has the keyword arguments for a kind of server."""
        super().__init__()
        self._options = options or {}
        self._servers: dict[type[Server], Server] = {}

    def get(self, kind: type[S]) -> S:
        if kind not in self._servers:
            self._servers[kind] = self.enter_context(kind(**self._options.get(kind, {})))
        elif not self._servers[kind].running:
            self._servers[kind].start()
        return self._servers[kind]
