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
from tests.support.servers import Postgres
from tools.chaos import evidence
from tools.chaos.brokers import BROKERS, QUEUES
from tools.chaos.options import Options

PRODUCERS = 2
POOLS = [("prefork", 2), ("threads", 3), ("prefork", 1)]


class Node:
    """A place for one process, which may be replaced by another release."""

    def __init__(self, cluster: "Cluster", name: str, *arguments: object, release: str = "new"):
        self.name, self.release = name, release
        self._cluster, self._arguments = cluster, arguments
        self._lives = itertools.count(1)
        self.start()
        cluster.cleanup.callback(self.kill)

    def start(self) -> None:
        life = f"{self._cluster.options.seed}/{self.name}/{next(self._lives)}"
        self.process = Process(
            [sys.executable, "-m", *self._arguments],
            self._cluster.directory / f"{self.name}.log",
            cwd=self._cluster.directory,
            env=self._cluster.environment(CAMPAIGNS_RELEASE=self.release, CHAOS_SEED=life),
        )
        self.process.start()

    def kill(self) -> None:
        self.process.kill()


class Cluster:
    def __init__(self, options: Options, directory: Path, cleanup: contextlib.ExitStack) -> None:
        self.options, self.directory, self.cleanup = options, directory, cleanup
        self.has_plugin = options.mode != "stock"
        self.ledger = Ledger(directory / "ledger")
        self.database = cleanup.enter_context(Postgres(track_commit_timestamp="on"))
        self.broker = cleanup.enter_context(BROKERS[options.broker]())
        self.database_proxy = cleanup.enter_context(contextlib.closing(Proxy(self.database.port)))
        self.broker_proxy = cleanup.enter_context(contextlib.closing(Proxy(self.broker.port)))
        self._manage("migrate")
        self.database.execute(evidence.SCHEMA)

        self.workers = [self._worker(number, *pool) for number, pool in enumerate(POOLS)]
        self.relays = []
        if self.has_plugin and options.faults:
            self.relays.append(Node(self, "relay", "django", "safeguards", "relay"))
        for worker in self.workers:
            worker.process.wait_until_ready(lambda w=worker: " ready." in w.process.logs())
        self.producers = [self._producer(number) for number in range(PRODUCERS)]

    def environment(self, **more: str) -> dict[str, str]:
        database = f"{self.database.user}@{self.database.host}:{self.database_proxy.port}/postgres"
        return {
            **child_environment(),
            "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples" / "campaigns")]),
            "DJANGO_SETTINGS_MODULE": "tools.chaos.site.settings",
            "CAMPAIGNS_DATA_DIR": str(self.directory),
            "CAMPAIGNS_DATABASE_URL": f"postgresql://{database}",
            "CAMPAIGNS_BROKER_URL": self.broker.url_at(self.broker_proxy.port),
            "CAMPAIGNS_SAFEGUARDS": "commit cutoff deploy" if self.has_plugin else "",
            "CHAOS_MODE": self.options.mode,
            **more,
        }

    def committed(self, condition: str = "true") -> int:
        query = f"SELECT count(*) FROM {evidence.TABLE} WHERE {condition}"
        return self.database.execute(query)[0][0]

    def kept_rows(self) -> dict[str, int]:
        """What the plugin itself says that it has yet to see through."""
        if not self.has_plugin:
            return {}
        status = json.loads(self._manage("safeguards", "status", "--json"))
        open_ids = self._manage(
            "safeguards", "list", "--state=paused,queued,running", "--ids", "--limit=0"
        )
        status["paused, queued or running"] = len(open_ids.split())
        states = ("waiting", "held", "parked", "paused, queued or running")
        return {state: status[state] for state in states if status[state]}

    def _worker(self, number: int, pool: str, concurrency: int) -> Node:
        return Node(
            self,
            f"worker-{number}",
            *("celery", "--app=mysite", "worker", *QUICK_START, "--loglevel=INFO"),
            *(f"--pool={pool}", f"--concurrency={concurrency}", f"--hostname=w{number}@chaos"),
            f"--queues={','.join(QUEUES)}",
            release="old" if number == 0 and not self.options.rounds else "new",
        )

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
            env=self.environment(),
            stdout=subprocess.PIPE,
            text=True,
            check=True,
            timeout=START_TIMEOUT,
        ).stdout
