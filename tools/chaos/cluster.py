"""The example project on private servers, reached through proxies."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tests.support.deployment import QUICK_START
from tests.support.environment import ROOT, child_environment
from tests.support.ledger import Ledger
from tests.support.process import START_TIMEOUT, Process
from tests.support.proxy import Proxy
from tests.support.releases import extract_release_0_1
from tools.chaos import evidence
from tools.chaos.brokers import BROKERS
from tools.chaos.databases import DATABASES, ChaosPostgres
from tools.chaos.evidence import QUEUES, SHARED, Record
from tools.chaos.options import Options

PRODUCERS = 2
POOLS = [("prefork", 2), ("threads", 3), ("prefork", 2)]
OPEN_STATES = "waiting,held,parked,paused,queued,running"
ENDED_STATES = "succeeded,errored,revoked,failed"


class Node:
    """A place for one process. Each start of it is a *life*."""

    def __init__(self, cluster: "Cluster", name: str, *arguments: object, **variables: str):
        self.name, self.variables = name, variables
        self._cluster, self._arguments = cluster, arguments
        self._lives = itertools.count(1)
        self.start()
        cluster.cleanup.callback(lambda: self.process.kill())

    def start(self) -> None:
        self.life = f"{self._cluster.options.seed}/{self.name}/{next(self._lives)}"
        self.process = Process(
            [sys.executable, "-m", *self._arguments],
            self._cluster.directory / f"{self.name}.log",
            cwd=self._cluster.directory,
            env=self._cluster.environment(CHAOS_LIFE=self.life, **self.variables),
        )
        self.process.start()

    @property
    def is_ready(self) -> bool:
        return (self._cluster.directory / f"{self.process.pid}.ready").exists()

    def kill(self) -> None:
        self.note_gone()
        self.process.kill()

    def note_gone(self, pool_process: int | None = None, **more: object) -> None:
        self._cluster.ledger.record("gone", life=self.life, process=pool_process, **more)


class Cluster:
    def __init__(self, options: Options, directory: Path, cleanup: contextlib.ExitStack) -> None:
        self.options, self.directory, self.cleanup = options, directory, cleanup
        self.ledger = Ledger(directory / "ledger")
        self.database = cleanup.enter_context(DATABASES[options.database]())
        self.broker = cleanup.enter_context(BROKERS[options.broker]())
        self.database_proxy = cleanup.enter_context(contextlib.closing(Proxy(self.database.port)))
        self.broker_proxy = cleanup.enter_context(contextlib.closing(Proxy(self.broker.port)))
        self._standby: ChaosPostgres | None = None
        self._manage("migrate")
        for statement in evidence.SCHEMA:
            self.database.query(statement)

        # The first begins on the app's older release, which lacks a task.
        releases = ["new" if options.rounds else "old", "new", "new"]
        # The last is as on another host: no other process sees its lock file.
        (other_host := directory / "other-host").mkdir()
        hosts = [directory, directory, other_host]
        self.workers = [
            self._worker(f"worker-{number}", *pool, QUEUES, CHAOS_RELEASE=release, TMPDIR=str(host))
            for number, (pool, release, host) in enumerate(zip(POOLS, releases, hosts, strict=True))
        ]
        self.foreign_workers = self._foreign_workers() if options.is_mixed else []
        self.relays = []
        if options.has_plugin and options.faults:
            self.relays.append(Node(self, "relay", "django", "safeguards", "relay"))
        for worker in (*self.workers, *self.foreign_workers):
            worker.process.wait_until_ready(lambda w=worker: w.is_ready)
        self.producers = [self._producer(number) for number in range(PRODUCERS)]

    @property
    def consumers(self) -> list[Node]:
        return [*self.workers, *self.foreign_workers, *self.relays]

    def environment(self, **more: str) -> dict[str, str]:
        server = self.database
        database = f"{server.user}@{server.host}:{self.database_proxy.port}/{server.name}"
        return {
            **child_environment(),
            "PYTHONPATH": _path(),
            "TMPDIR": str(self.directory),  # For the lock files that killed workers leave.
            "DJANGO_SETTINGS_MODULE": "tools.chaos.site.settings",
            "CAMPAIGNS_DATA_DIR": str(self.directory),
            "CAMPAIGNS_DATABASE_URL": f"postgresql://{database}",
            "CAMPAIGNS_BROKER_URL": self.broker.url_at(self.broker_proxy.port),
            "CAMPAIGNS_SAFEGUARDS": "commit cutoff deploy" if self.options.has_plugin else "",
            "CHAOS_ENGINE": server.engine,
            "CHAOS_MODE": self.options.mode,
            "CHAOS_MIXED": "yes" * self.options.is_mixed,
            **more,
        }

    def start_standby(self) -> None:
        self._standby = self.cleanup.enter_context(ChaosPostgres(copy_of=self.database))

    def switch_database(self) -> None:
        self.database.hand_over_to(self._standby)
        self.database, self._standby = self._standby, self.database
        self.database_proxy.target_port = self.database.port
        self._standby.start()

    def committed(self) -> int:
        return self.database.query(f"SELECT count(*) FROM {evidence.TABLE}")[0][0]

    def open_rows(self) -> list[dict[str, Any]]:
        """What the plugin itself says that it has yet to see through."""
        return self._list(OPEN_STATES) if self.options.has_plugin else []

    def records(self) -> list[Record] | None:
        if not self.options.has_plugin:
            return None
        rows = self._list(f"{OPEN_STATES},{ENDED_STATES}")
        return [Record(*map(row.get, Record._fields)) for row in rows]

    def _list(self, states: str) -> list[dict[str, Any]]:
        options = (f"--state={states}", "--limit=0", "--json")
        return json.loads(self._manage("safeguards", "list", *options))

    def _worker(
        self, name: str, pool: str, concurrency: int, queues: tuple[str, ...], **variables: str
    ) -> Node:
        return Node(
            self,
            name,
            *("celery", "--app=mysite", "worker", *QUICK_START, "--loglevel=WARNING"),
            *(f"--pool={pool}", f"--concurrency={concurrency}", f"--hostname={name}@chaos"),
            f"--queues={','.join(queues)}",
            CHAOS_WORKER=f"{name}@chaos",
            **variables,
        )

    def _foreign_workers(self) -> list[Node]:
        extract_release_0_1(release := self.directory / "release-0.1")
        kinds = {"stock": {"CAMPAIGNS_SAFEGUARDS": ""}, "0.1": {"PYTHONPATH": _path(release)}}
        return [
            self._worker(f"worker-{kind}", "prefork", 1, (SHARED,), CHAOS_FOREIGN=kind, **variables)
            for kind, variables in kinds.items()
        ]

    def _producer(self, number: int) -> Node:
        load: list[Any] = ["steady", self.options.rate / PRODUCERS]
        if self.options.rounds:
            load = ["rounds", len(range(number, self.options.rounds, PRODUCERS))]
        return Node(self, f"producer-{number}", "tools.chaos.site", *load)

    def resume_all(self) -> None:
        self._run("tools.chaos.site", "resume")

    def _manage(self, *arguments: str) -> str:
        return self._run("django", *arguments)

    def _run(self, *arguments: str) -> str:
        return subprocess.run(
            [sys.executable, "-m", *arguments],
            cwd=self.directory,
            env=self.environment(),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            timeout=START_TIMEOUT,
        ).stdout


def _path(*first: Path) -> str:
    return os.pathsep.join(map(str, [*first, ROOT, ROOT / "examples" / "campaigns"]))
