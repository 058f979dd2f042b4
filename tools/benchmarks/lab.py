"""The private servers of a run, and its way of taking turns."""

import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.deployment import Deployment
from tests.support.options import Options
from tests.support.servers import MariaDB, Postgres, SharedServers
from tools.benchmarks.contenders import ADAPTERS, Contender
from tools.benchmarks.meter import COUNTING
from tools.benchmarks.profiling import Profiler
from tools.benchmarks.queues import RabbitQueue, RedisQueue
from tools.benchmarks.report import Report, Samples
from tools.benchmarks.sites import Site, Worker


@dataclass(frozen=True)
class Stack:
    database: str = "postgres"
    broker: str = "redis"
    result_backend: bool = False
    #: On a PostgreSQL that a `Meter` can read.
    counting: bool = False


DEFAULT_STACK = Stack()
#: The tests' producers log at INFO, which would slow the contenders that log each task.
ONLY_WARNINGS = {"version": 1, "disable_existing_loggers": False, "root": {"level": "WARNING"}}


class Lab(ExitStack):
    def __init__(
        self,
        *,
        scale: float = 1,
        rounds: int | None = None,
        rivals: bool = True,
        profiler: Profiler | None = None,
    ) -> None:
        super().__init__()
        self.report = Report()
        self._scale, self._rounds, self._rivals, self._profiler = scale, rounds, rivals, profiler
        durable = {kind: {"durable": True} for kind in (Postgres, MariaDB)}
        self._servers = self.enter_context(SharedServers(durable))
        counting = {Postgres: {"durable": True, **COUNTING}}
        self._counting_servers = self.enter_context(SharedServers(counting))
        self._directory = self.enter_context(tempfile.TemporaryDirectory(prefix="benchmarks-"))

    @property
    def postgres(self) -> Postgres:
        return self._servers.get(Postgres)

    @property
    def has_rivals(self) -> bool:
        return self._rivals and not self._profiler

    def scaled(self, count: int) -> int:
        return max(round(count * self._scale), 2)

    @contextmanager
    def sites(
        self,
        contenders: Sequence[Contender],
        stack: Stack = DEFAULT_STACK,
        *,
        agents: int = 1,
        pool: str | None = None,
    ) -> Iterator[list[Site]]:
        """A fresh site for each contender in this run. With a `pool`, each has a worker."""
        with ExitStack() as cleanup:
            sites = [self._site(one, stack, cleanup) for one in contenders if self._takes_part(one)]
            for site in sites:
                site.worker = Worker(site, pool) if pool else None
                for _ in range(agents):
                    site.add_agent().call("prepare")
            yield sites
            for site in sites:
                site.verify_plugin(site.agent.call("has_plugin"))

    def interleave(
        self,
        sites: Sequence[Site],
        measure: Callable[[Site], dict[str, float]],
        rounds: int,
        warm_up: Callable[[Site], object] | None = None,
    ) -> dict[str, Samples]:
        """Measure each site once a round, in shuffled order. Returns the samples of each figure."""
        for site in sites:
            (warm_up or measure)(site)
        figures: dict[str, Samples] = defaultdict(lambda: {site.label: [] for site in sites})
        order = random.Random(0)
        with self._profiler.watching(sites) if self._profiler else ExitStack():
            for _ in range(self.rounds(rounds)):
                for site in order.sample(sites, len(sites)):
                    for figure, value in measure(site).items():
                        figures[figure][site.label].append(value)
        return figures

    def rounds(self, usual: int) -> int:
        return self._rounds or usual

    def _takes_part(self, contender: Contender) -> bool:
        if self._profiler:
            return contender.is_ours
        return self._rivals or not contender.requirements

    def _site(self, contender: Contender, stack: Stack, cleanup: ExitStack) -> Site:
        adapter = f"{ADAPTERS}.{contender.adapter}"
        options = Options(
            database=stack.database,
            broker=stack.broker,
            backend="redis" if stack.result_backend else None,
            append_only=contender.append_only,
            python=str(contender.python()),
            plugin=contender.is_ours,
            apps=contender.apps,
            app_class=contender.app_class,
            tasks=["tools.benchmarks.project.tasks", adapter],
            database_settings={"CONN_MAX_AGE": contender.settings.get("CONN_MAX_AGE", 0)},
            settings={"ADAPTER": adapter, "LOGGING": ONLY_WARNINGS, **contender.settings},
        )
        directory = Path(tempfile.mkdtemp(dir=self._directory))
        servers = self._counting_servers if stack.counting else self._servers
        deployment = Deployment(options, servers, directory, cleanup)
        url = deployment.broker.settings()["broker_url"]
        env = {name: value.format(broker_url=url) for name, value in contender.env.items()}
        deployment.options = options.but(env=env)
        if contender.companion:
            program, *arguments = contender.companion
            deployment.start_process(contender.python().with_name(program), *arguments)
        queue = RabbitQueue(url) if stack.broker == "rabbitmq" else RedisQueue(url)
        cleanup.callback(queue.close)
        return Site(contender, deployment, queue)
