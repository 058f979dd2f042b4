"""The private servers of a run, and its way of taking turns."""

import itertools
import random
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tests.support.databases import KINDS
from tests.support.servers import MariaDB, Postgres, RabbitMQ, Redis
from tools.benchmarks.contenders import Contender
from tools.benchmarks.profiling import Profiler
from tools.benchmarks.queues import RabbitQueue, RedisQueue
from tools.benchmarks.report import Report, Samples
from tools.benchmarks.sites import Site, Worker


@dataclass(frozen=True)
class Stack:
    database: str = "postgres"
    broker: str = "redis"
    result_backend: bool = False


DEFAULT_STACK = Stack()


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
        self._names = (f"site_{number}" for number in itertools.count())

    @cached_property
    def postgres(self) -> Postgres:
        return self.enter_context(Postgres(durable=True))

    @cached_property
    def mariadb(self) -> MariaDB:
        return self.enter_context(MariaDB(durable=True))

    @cached_property
    def rabbitmq(self) -> RabbitMQ:
        return self.enter_context(RabbitMQ())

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
            redis = cleanup.enter_context(Redis())
            sites = [
                self._site(contender, stack, f"redis://{redis.host}:{redis.port}/{number}", cleanup)
                for number, contender in enumerate(contenders)
                if self._takes_part(contender)
            ]
            for site in sites:
                site.add_agent().begin("migrate")
            for site in sites:
                site.agent.result()
                site.worker = Worker(site, pool) if pool else None
                for agent in [site.agent, *(site.add_agent() for _ in range(agents - 1))]:
                    agent.call("prepare")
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

    def _site(self, contender: Contender, stack: Stack, redis_url: str, cleanup: ExitStack) -> Site:
        name = next(self._names)
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="benchmarks-")))
        if stack.broker == "rabbitmq":
            self.rabbitmq.create_vhost(name)
            cleanup.callback(self.rabbitmq.drop_vhost, name)
            queue = RabbitQueue(self.rabbitmq.url.removesuffix("/") + name)
        else:
            queue = RedisQueue(redis_url)
        database = self._database(stack.database, name, directory, cleanup)
        database["CONN_MAX_AGE"] = contender.settings.get("CONN_MAX_AGE", 0)
        settings = {
            "ADAPTER": f"tools.benchmarks.project.adapters.{contender.adapter}",
            "APP_CLASS": "celery.Celery",
            "CELERY_BROKER_URL": queue.url,
            "CELERY_RESULT_BACKEND": redis_url if stack.result_backend else None,
            "DATABASES": {"default": database},
            "INSTALLED_APPS": ["tools.benchmarks.project", *contender.apps],
            "USE_PSYCOPG2": stack.database == "psycopg2",
            **contender.settings,
        }
        return cleanup.enter_context(Site(contender, queue, settings, directory))

    def _database(
        self, kind: str, name: str, directory: Path, cleanup: ExitStack
    ) -> dict[str, Any]:
        if kind == "sqlite":
            return {**KINDS[kind], "NAME": str(directory / "db.sqlite3")}
        server = self.mariadb if kind == "mysql" else self.postgres
        server.create_database(name)
        cleanup.callback(server.drop_database, name)
        address = {"HOST": server.host, "PORT": server.port, "USER": server.user}
        return {**KINDS[kind], "NAME": name, **address}
