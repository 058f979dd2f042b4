"""One contender's database, queue and processes."""

import json
import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from tests.support.environment import child_environment
from tests.support.process import Process
from tests.support.waiting import wait_until
from tools.benchmarks.contenders import Contender
from tools.benchmarks.queues import RabbitQueue, RedisQueue, WrongResult, verify

MAX_JOB_SECONDS = 900


class Agent:
    """A process that runs the functions of `project.jobs`."""

    def __init__(self, site: "Site") -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            descriptor = theirs.fileno()
            self._process = site.start(
                "tools.benchmarks.project.agent", descriptor, pass_fds=[descriptor]
            )

    def begin(self, job: str, *arguments: Any, **options: Any) -> None:
        self._pipe.send((job, arguments, options))

    def result(self) -> Any:
        try:
            answered = self._pipe.poll(MAX_JOB_SECONDS)
            value, error = self._pipe.recv() if answered else (None, "It took too long.")
        except (EOFError, ConnectionError):
            value, error = None, "It exited."
        if error:
            raise RuntimeError(f"{self._process.name} failed: {error}\n{self._process.logs()}")
        return value

    def call(self, job: str, *arguments: Any, **options: Any) -> Any:
        self.begin(job, *arguments, **options)
        return self.result()

    def time(self, job: str, *arguments: Any, **options: Any) -> float:
        """The seconds that a job takes, measured in its own process."""
        started_at, ended_at = self.call("timed", job, *arguments, **options)
        return ended_at - started_at


class Worker:
    def __init__(self, site: "Site", pool: str) -> None:
        options = [f"--pool={pool}", "--concurrency=1", "--without-mingle"]
        self.process = site.start(
            "celery", "--app=tools.benchmarks.project.celery", "worker", *options
        )

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def cpu_seconds(self) -> float:
        main = psutil.Process(self.process.pid)
        return sum(sum(each.cpu_times()[:2]) for each in [main, *main.children()])

    def memory(self) -> int:
        """Of the main process, which is the one that holds messages."""
        return psutil.Process(self.process.pid).memory_info().rss


class Site(ExitStack):
    def __init__(
        self,
        contender: Contender,
        queue: RedisQueue | RabbitQueue,
        settings: dict[str, Any],
        directory: Path,
    ) -> None:
        super().__init__()
        self.contender, self.label = contender, contender.label
        self.queue, self.directory = queue, directory
        self.database_name = settings["DATABASES"]["default"]["NAME"]
        self.agents: list[Agent] = []
        self.worker: Worker | None = None
        self._settings = settings
        self._serials = range(0)
        self._processes: list[Process] = []
        self.callback(queue.close)

    @property
    def agent(self) -> Agent:
        return self.agents[0]

    def add_agent(self) -> Agent:
        self.agents.append(Agent(self))
        return self.agents[-1]

    def start(self, module: str, *arguments: object, **popen_options: Any) -> Process:
        environment = {
            **child_environment(),
            "DJANGO_SETTINGS_MODULE": "tools.benchmarks.project.settings",
            "BENCHMARK_SETTINGS": json.dumps(self._settings),
        }
        process = Process(
            [self.contender.python(), "-m", module, *arguments],
            self.directory / f"{self.contender.adapter}-{len(self._processes)}.log",
            cwd=self.directory,
            env=environment,
            **popen_options,
        )
        self._processes.append(process)
        self.callback(process.kill)
        process.start()
        return process

    def serials(self, count: int) -> range:
        """Numbers for the next tasks."""
        self._serials = range(self._serials.stop, self._serials.stop + count)
        return self._serials

    def verify_sent(self, serials: range) -> None:
        """Empty the queue: it must have just these tasks, and the table none."""
        self.verify_drained()
        verify(self.label, serials, self.queue.take_all())

    def verify_drained(self) -> None:
        what = f"the table of {self.label} to drain"
        wait_until(lambda: not self.agent.call("waiting"), what, show=self.logs)

    def verify_plugin(self, is_imported: bool) -> None:
        if is_imported != self.contender.is_ours:
            raise WrongResult(f"{self.label}: celery_safeguards imported is {is_imported}.")

    def logs(self) -> str:
        return "\n".join(process.logs()[-4000:] for process in self._processes)
