"""The two databases."""

from typing import Any

from tests.support.servers import MariaDB, Postgres
from tests.support.waiting import wait_until


class ChaosPostgres(Postgres):
    engine, name = "postgresql", "postgres"
    committed_at = "extract(epoch FROM pg_xact_commit_timestamp(xmin))::float"

    def __init__(self, copy_of: "ChaosPostgres | None" = None) -> None:
        super().__init__(
            track_commit_timestamp="on", wal_keep_size="512MB", wal_retrieve_retry_interval="200ms"
        )
        self._copy_of = copy_of

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        return self.execute(sql)

    def hand_over_to(self, standby: "ChaosPostgres") -> None:
        """A planned switchover, which loses nothing. At its next start this is the standby."""
        streaming = "SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"
        wait_until(lambda: self.execute(streaming), "the standby to stream", show=standby.logs)
        self.stop()
        standby.execute("SELECT pg_promote()")
        self._follow(standby)

    def _follow(self, primary: Postgres) -> None:
        address = f"host={primary.host} port={primary.port} user={primary.user}"
        with (self.directory / "data" / "postgresql.auto.conf").open("a") as settings:
            settings.write(f"primary_conninfo = '{address}'\n")
        (self.directory / "data" / "standby.signal").touch()

    def _initialize(self) -> None:
        if (primary := self._copy_of) is None:
            return super()._initialize()
        address = (f"--host={primary.host}", f"--port={primary.port}", f"--username={primary.user}")
        self._run("pg_basebackup", "--pgdata=data", "--checkpoint=fast", "--no-sync", *address)
        return self._follow(primary)


class ChaosMySQL(MariaDB):
    engine, name = "mysql", "chaos"
    #: It keeps no time of a commit, so the ledger has to.
    committed_at = "NULL"

    def __enter__(self):
        super().__enter__().create_database(self.name)
        return self

    def query(self, sql: str) -> list[tuple[Any, ...]]:
        return self.execute(sql, self.name)


DATABASES = {"postgres": ChaosPostgres, "mysql": ChaosMySQL}
