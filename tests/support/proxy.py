"""A loopback TCP proxy that breaks connections on demand."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine
from typing import Any

from tests.support.ports import HOST, Port


class Proxy:
    """Forwards `port` to `target_port`."""

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._port = Port()
        self.port = self._port.number
        self._listener: asyncio.Server | None = None
        self._transports: set[asyncio.WriteTransport] = set()
        self._flowing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.restore()

    def cut(self) -> None:
        """Drop the open connections. New ones are still accepted."""
        self._run(self._cut())

    def refuse(self) -> None:
        """Drop the open connections and refuse new ones, until `restore`."""
        self._run(self._refuse())

    def stall(self) -> None:
        """Accept connections but pass nothing on, until `restore` delivers what was held."""
        self._run(self._stall())

    def restore(self) -> None:
        self._run(self._restore())

    def close(self) -> None:
        self._run(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._port.release()

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _cut(self) -> None:
        for transport in self._transports:
            transport.abort()

    async def _refuse(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None
        await self._cut()

    async def _stall(self) -> None:
        self._flowing.clear()
        await self._listen()

    async def _restore(self) -> None:
        self._flowing.set()
        await self._listen()

    async def _listen(self) -> None:
        if not self._listener:
            self._listener = await asyncio.start_server(self._serve, HOST, self.port)

    async def _close(self) -> None:
        await self._refuse()
        self._flowing.set()
        if connections := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(connections, timeout=5)

    async def _serve(self, from_client: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        try:
            from_server, server = await asyncio.open_connection(HOST, self.target_port)
        except OSError:
            client.transport.abort()
            return
        transports = {client.transport, server.transport}
        self._transports |= transports
        if not self._listener:
            await self._cut()
        await asyncio.gather(self._pump(from_client, server), self._pump(from_server, client))
        self._transports -= transports

    async def _pump(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError), contextlib.closing(sink):
            while True:
                data = await source.read(65536)
                await self._flowing.wait()
                if not data or sink.is_closing():
                    return
                sink.write(data)
                await sink.drain()
