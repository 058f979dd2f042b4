"""One contender's database, queue and processes."""

import signal
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil

from tests.support.deployment import Deployment
from tests.support.producer import Producer
from tests.support.waiting import wait_until
from tools.benchmarks.contenders import Contender
from tools.benchmarks.project import run_job, starts
from tools.benchmarks.queues import RabbitQueue, RedisQueue, WrongResult, verify

MAX_JOB_SECONDS = 900


class Agent:
    """A producer that runs the functions of `project.jobs` by their names."""

    def __init__(self, producer: Producer) -> None:
        self._producer = producer

    def begin(self, job: str, *arguments: Any, **options: Any) -> None:
        self._producer.begin(run_job, job, *arguments, **options)

    def result(self) -> Any:
        try:
            return self._producer.result(MAX_JOB_SECONDS)
        except Exception as error:
            raise RuntimeError(f"{self._producer.name} failed:\n{self._producer.logs()}") from error

    def call(self, job: str, *arguments: Any, **options: Any) -> Any:
        self.begin(job, *arguments, **options)
        return self.result()

    def time(self, job: str, *arguments: Any, **options: Any) -> float:
        """The seconds that a job takes, measured in its own process."""
        started_at, ended_at = self.call("timed", job, *arguments, **options)
        return ended_at - started_at


class Worker:
    def __init__(
        self, site: "Site", pool: str, concurrency: int = 1, *, is_remote: bool = False
    ) -> None:
        """One that `is_remote` has a temporary folder of its own, as one on another host has."""
        # Not `start_worker`, which logs each task and turns off gossip and heartbeats.
        command = [*site.contender.worker, f"--concurrency={concurrency}"]
        self._is_celery = command[0] == "celery"
        if self._is_celery:
            name = f"worker-{len(site.deployment.processes)}@localhost"
            command += [f"--pool={pool}", "--without-mingle", f"--hostname={name}"]
        env = {"TMPDIR": tempfile.mkdtemp(dir=site.directory)} if is_remote else {}
        python = site.deployment.options.python
        self.process = site.deployment.start_process(python, "-m", *command, env=env)

    def wait_until_ready(self) -> None:
        """Only Celery's workers say when they are."""
        if self._is_celery:
            self.process.wait_until_ready(self.process.log.with_suffix(".ready").exists)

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


class Site:
    def __init__(
        self, contender: Contender, deployment: Deployment, queue: RedisQueue | RabbitQueue
    ) -> None:
        self.contender, self.label = contender, contender.label
        self.deployment, self.directory = deployment, deployment.directory
        self.queue = queue
        self.agents: list[Agent] = []
        self.worker: Worker | None = None
        self._serials = range(0)

    @property
    def agent(self) -> Agent:
        return self.agents[0]

    def add_agent(self) -> Agent:
        self.agents.append(Agent(self.deployment.start_producer()))
        return self.agents[-1]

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

    def wait_for_starts(self, serials: range) -> dict[int, float]:
        """When each task started. So far, every task of this site must have done so just once."""
        wait_until(
            lambda: starts.count(self.directory) >= serials.stop or not self.worker.process.running,
            f"the tasks of {self.label} to start",
            timeout=MAX_JOB_SECONDS,
            show=self.logs,
        )
        if not self.worker.process.running:
            raise RuntimeError(f"The worker of {self.label} exited:\n{self.logs()}")
        self.verify_finished()
        started = starts.read(self.directory)
        verify(self.label, range(serials.stop), [serial for serial, _ in started])
        return {serial: moment for serial, moment in started if serial in serials}

    def verify_finished(self) -> None:
        what = f"the rows of {self.label} to say that they succeeded"
        wait_until(lambda: not self.agent.call("unfinished"), what, show=self.logs)

    def verify_plugin(self, is_imported: bool) -> None:
        if is_imported != self.contender.is_ours:
            raise WrongResult(f"{self.label}: celery_safeguards imported is {is_imported}.")

    def logs(self) -> str:
        return "\n".join(process.logs()[-4000:] for process in self.deployment.processes)
