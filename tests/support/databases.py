"""A deployment's own databases, cloned from a migrated template."""

import contextlib
import shutil
import sqlite3
import uuid
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

from tests.support.options import Options
from tests.support.proxy import Proxy
from tests.support.servers import MariaDB, PgBouncer, Postgres, SharedServers

DatabaseSettings = dict[str, Any]

#: For a FROM clause: the tasks that the table alone has.
STORED = (
    "(SELECT * FROM celery_safeguards_message "
    "WHERE state IN ('waiting', 'held', 'parked', 'failed')) AS stored_rows"
)

POSTGRES = {"ENGINE": "django.db.backends.postgresql"}
KINDS: dict[str, DatabaseSettings] = {
    "postgres": POSTGRES,
    "psycopg2": POSTGRES,
    "pool": {**POSTGRES, "OPTIONS": {"pool": {"min_size": 1, "max_size": 8}}},
    "pgbouncer": {**POSTGRES, "DISABLE_SERVER_SIDE_CURSORS": True},
    "mysql": {"ENGINE": "django.db.backends.mysql"},
    "sqlite": {"ENGINE": "django.db.backends.sqlite3"},
}


class SQLiteFiles:
    """Stands in for a server. A database's name is its path."""

    def execute(self, sql: str, database: str) -> list[tuple[Any, ...]]:
        with contextlib.closing(sqlite3.connect(database, timeout=30)) as connection, connection:
            return connection.execute(sql).fetchall()

    def create_database(self, name: str, template: str | None = None) -> None:
        if template:
            shutil.copyfile(template, name)


class Databases:
    """`server` is shared with later tests, which start it again if it is left down."""

    _templates: dict[Hashable, str] = {}

    def __init__(
        self,
        options: Options,
        servers: SharedServers,
        directory: Path,
        cleanup: contextlib.ExitStack,
    ) -> None:
        if options.database not in KINDS:
            raise ValueError(f"Unknown database {options.database!r}: choose from {list(KINDS)}")
        self._options = options
        self._directory = directory
        self.names: dict[str, str] = {}
        self.proxy: Proxy | None = None
        if options.database == "sqlite":
            self.server, self._port = SQLiteFiles(), None
            return
        self.server = servers.get(MariaDB if options.database == "mysql" else Postgres)
        cleanup.callback(self._drop)
        self._port = self.server.port
        if options.database == "pgbouncer":
            self.pgbouncer = cleanup.enter_context(PgBouncer(self.server))
            self._port = self.pgbouncer.port
        if "database" in options.proxied:
            self.proxy = cleanup.enter_context(contextlib.closing(Proxy(self._port)))
            self._port = self.proxy.port

    def create(self, migrate: Callable[[DatabaseSettings], None]) -> None:
        template = self._template(migrate)
        for alias in ("default", *self._options.aliases):
            name = self._new_name(alias)
            self.server.create_database(name, template)
            self.names[alias] = name

    def settings(self) -> dict[str, DatabaseSettings]:
        kind = KINDS[self._options.database]
        return {
            alias: {**kind, **self._address(name, self._port)} for alias, name in self.names.items()
        }

    def execute(self, sql: str, alias: str = "default") -> list[tuple[Any, ...]]:
        """Run and commit one statement, on a connection of its own that bypasses any proxy."""
        return self.server.execute(sql, self.names[alias])

    def _template(self, migrate: Callable[[DatabaseSettings], None]) -> str:
        options = self._options
        is_sqlite = isinstance(self.server, SQLiteFiles)
        schema = (options.plugin and options.migrated, options.admin, *options.apps)
        key = (self._directory.parent if is_sqlite else self.server, *schema)
        if key not in self._templates:
            name = self._new_name("template")
            self.server.create_database(name)
            address = self._address(name, None if is_sqlite else self.server.port)
            migrate({"ENGINE": KINDS[options.database]["ENGINE"], **address})
            self._templates[key] = name
        return self._templates[key]

    def _new_name(self, prefix: str) -> str:
        name = f"{prefix}_{uuid.uuid4().hex[:12]}"
        is_sqlite = isinstance(self.server, SQLiteFiles)
        return str(self._directory / f"{name}.sqlite3") if is_sqlite else name

    def _address(self, name: str, port: int | None) -> DatabaseSettings:
        if port is None:
            return {"NAME": name}
        return {"NAME": name, "HOST": self.server.host, "PORT": port, "USER": self.server.user}

    def _drop(self) -> None:
        if self.server.running:
            for name in self.names.values():
                self.server.drop_database(name)
