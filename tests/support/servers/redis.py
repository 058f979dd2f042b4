import socket

from tests.support.servers.base import Server


class Redis(Server):
    """With `append_only`, what Redis has acknowledged survives a restart or a kill."""

    program = "redis-server"
    debian_package = "redis-server"
    conda_package = "redis-server"

    def __init__(self, *, append_only: bool = False) -> None:
        super().__init__()
        self._append_only = append_only

    @property
    def url(self) -> str:
        return self.url_at(self.port)

    def url_at(self, port: int) -> str:
        """Through a proxy on this port."""
        return f"redis://{self.host}:{port}/0"

    def client(self):
        import redis

        return redis.Redis(self.host, self.port)

    def _arguments(self) -> list[object]:
        append_only = "yes" if self._append_only else "no"
        return ["--bind", self.host, "--port", self.port, "--save", "", "--appendonly", append_only]

    def _is_ready(self) -> bool:
        try:
            with socket.create_connection((self.host, self.port)) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(64).startswith(b"+PONG")
        except OSError:
            return False


class Sentinel(Redis):
    MASTER = "main"

    def __init__(self, master: Redis) -> None:
        super().__init__()
        monitor = f"sentinel monitor {self.MASTER} {master.host} {master.port} 1\n"
        (self.directory / "sentinel.conf").write_text(monitor)

    def _arguments(self) -> list[object]:
        return ["sentinel.conf", "--sentinel", "--bind", self.host, "--port", self.port]
