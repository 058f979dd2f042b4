import signal
from typing import Any

from tests.support.servers.base import Server


class Postgres(Server):
    """`durable` keeps PostgreSQL's default fsync; `settings` are further server settings."""

    program = "postgres"
    debian_package = "postgresql"
    conda_package = "postgresql"
    refuses_root = True
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.
    user = "postgres"

    def __init__(self, *, durable: bool = False, **settings: object) -> None:
        super().__init__()
        self._settings = {
            "listen_addresses": self.host,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 200,
            "dynamic_shared_memory_type": "mmap",  # Leaves nothing in /dev/shm when killed.
            **({} if durable else {"fsync": "off", "full_page_writes": "off"}),
            **settings,
        }

    def execute(self, sql: str, database: str = "postgres") -> list[tuple[Any, ...]]:
        import psycopg

        with psycopg.connect(
            host=self.host, port=self.port, user=self.user, dbname=database, autocommit=True
        ) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def create_database(self, name: str, template: str | None = None) -> None:
        self.execute(f'CREATE DATABASE "{name}" TEMPLATE "{template or "template0"}"')

    def drop_database(self, name: str) -> None:
        self.execute(f'DROP DATABASE "{name}" WITH (FORCE)')

    def close(self) -> None:
        try:
            if self.running:
                # Unlike SIGKILL, this frees the System V shared memory.
                self._process.stop(signal.SIGQUIT)
        finally:
            super().close()

    def _initialize(self) -> None:
        options = ["--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync"]
        self._run("initdb", "--pgdata=data", f"--username={self.user}", *options)

    def _arguments(self) -> list[object]:
        return ["-D", "data", *(f"--{name}={value}" for name, value in self._settings.items())]

    def _is_ready(self) -> bool:
        import psycopg

        try:
            return bool(self.execute("SELECT 1"))
        except psycopg.OperationalError:
            return False
