"""What a site has cost its servers, by their own counters."""

import contextlib
from collections.abc import Mapping

import psutil

from tools.benchmarks.sites import Site

#: For the PostgreSQL that counts. It is a server apart, so that counting slows nothing else.
COUNTING = {"shared_preload_libraries": "pg_stat_statements"}

TOTALS = """
SELECT (SELECT COALESCE(SUM(calls), 0) FROM pg_stat_statements WHERE dbid = datid),
    blks_hit + blks_read, pg_current_wal_insert_lsn() - '0/0'
FROM pg_stat_database WHERE datname = '{name}'
"""
SIZES = """
SELECT relname, pg_table_size(relid) FROM pg_stat_user_tables
UNION ALL SELECT relname || ' ' || indexrelname, pg_relation_size(indexrelid)
FROM pg_stat_user_indexes ORDER BY 1
"""


def cpu_seconds(pid: int) -> float:
    """Of a process and its descendants, with those that have ended."""
    main, total = psutil.Process(pid), 0.0
    for each in [main, *main.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def per_task(
    before: Mapping[str, float], after: Mapping[str, float], tasks: int
) -> dict[str, float]:
    return {name: (value - before.get(name, 0)) / tasks for name, value in after.items()}


class Meter:
    """For a site of a `counting` stack. WAL and processor time are the whole server's."""

    def __init__(self, site: Site) -> None:
        self._database = site.deployment.database
        self._server = self._database.server
        self._server.execute("CREATE EXTENSION IF NOT EXISTS pg_stat_statements")
        lock_file = self._server.directory / "data" / "postmaster.pid"
        self._redis = site.deployment.broker.redis
        self._pid = int(lock_file.read_text().split()[0])

    def read(self) -> dict[str, float]:
        """Totals so far. A session reports its buffers up to ten seconds late."""
        [totals] = self._server.execute(TOTALS.format(name=self._database.names["default"]))
        counts = zip(["statements", "buffers", "wal"], map(float, totals), strict=True)
        with self._redis.client() as client:
            info = client.info()
        return {
            **dict(counts),
            "database cpu": cpu_seconds(self._pid),
            "redis commands": info["total_commands_processed"],
        }

    def redis_bytes(self) -> int:
        """Of its keys alone: the server's own figure moves with its clients' buffers."""
        with self._redis.client() as client:
            return sum(client.memory_usage(key, samples=0) or 0 for key in set(client.scan_iter()))

    def compact(self) -> int:
        """Rewrite the tables with their live rows alone. Returns their bytes, with indexes."""
        tables = [name for name in self.sizes() if " " not in name]
        self._database.execute(f"VACUUM FULL {', '.join(tables)}")
        return sum(self.sizes().values())

    def sizes(self) -> dict[str, int]:
        """The bytes of each "table", and of each "table index"."""
        return dict(self._database.execute(SIZES))
