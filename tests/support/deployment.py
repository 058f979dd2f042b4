"""The test project, deployed for one test: databases, a broker, workers and producers."""

import contextlib
import functools
import itertools
import pickle
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tests.project.config import CONFIG_VARIABLE, Config
from tests.support.broker import Broker
from tests.support.client import Client
from tests.support.databases import Databases, DatabaseSettings
from tests.support.environment import child_environment
from tests.support.gates import Gate
from tests.support.ledger import Ledger
from tests.support.options import Options, merge
from tests.support.process import Process, run
from tests.support.producer import Producer
from tests.support.servers import SharedServers

if TYPE_CHECKING:
    from tests.support.nodes import Worker

CELERY = [sys.executable, "-m", "celery", "--app=tests.project"]
MANAGE = [sys.executable, "-m", "django"]
QUICK_START = ["--without-mingle", "--without-gossip", "--without-heartbeat"]


class Deployment:
    """Wherever a method takes `**changes`, they are `Options` for that process alone."""

    def __init__(
        self,
        options: Options,
        servers: SharedServers,
        directory: Path,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.options = options
        self.directory = directory
        self.processes: list[Process] = []
        self.ledger = Ledger(directory / "ledger")
        self._cleanup = cleanup
        self._numbers = itertools.count(1)
        self.database = Databases(options, servers, directory, cleanup)
        self.broker = Broker(options, servers, directory, cleanup)
        self.client = Client(merge(self.broker.settings(direct=True), options.celery))
        cleanup.callback(self.client.close)
        self.database.create(self._migrate_template)
        self._create_embedded_tables()

    def start_worker(
        self,
        *arguments: str,
        pool: str = "prefork",
        concurrency: int = 1,
        queues: Sequence[str] = ("celery",),
        wait: bool = True,
        **changes: Any,
    ) -> "Worker":
        """Start `celery worker`, with any further command-line arguments."""
        from tests.support.nodes import Worker  # pytest-celery is slow to import.

        options = self.options.but(**changes)
        name = self._new_name(f"worker-{options.release}")
        command = [
            *(options.python, *CELERY[1:], "worker", *QUICK_START),
            *("--loglevel=INFO", f"--hostname={name}@localhost"),
            *(f"--pool={pool}", f"--concurrency={concurrency}", f"--queues={','.join(queues)}"),
            *arguments,
        ]
        process = Process(command, self._log(name), **self._popen_options(name, options))
        worker = Worker(self._adopt(process), self.client.app)
        worker.start(wait=wait)
        return worker

    def start_producer(self, *, gevent: bool = False, **changes: Any) -> Producer:
        name, options = self._new_name("producer"), self.options.but(**changes)
        popen_options = self._popen_options(name, options)
        producer = Producer(self._log(name), gevent=gevent, python=options.python, **popen_options)
        self._adopt(producer).start()
        return producer

    def start_process(self, *command: object, **changes: Any) -> Process:
        """Start any command with the project's settings, such as `*CELERY, "beat"`."""
        name, options = self._new_name("process"), self.options.but(**changes)
        process = Process(command, self._log(name), **self._popen_options(name, options))
        self._adopt(process).start()
        return process

    @functools.cached_property
    def producer(self) -> Producer:
        return self.start_producer()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the function in `producer`. As a decorator, it binds the name to the result."""
        __tracebackhide__ = True
        return self.producer.run(function, *args, **kwargs)

    def manage(
        self, *arguments: str, check: bool = True, input: str = "", **changes: Any
    ) -> subprocess.CompletedProcess[str]:
        """Run a management command to its end."""
        __tracebackhide__ = True
        return self._manage(arguments, self.options.but(**changes), check=check, input=input)

    def hold(self, gate: str) -> Gate:
        """Make `pause_at(gate)` block until the returned gate is released."""
        return Gate(self.directory, gate).hold()

    def __reduce__(self) -> Any:
        raise TypeError("A function for a producer cannot use the deployment: see project.probes")

    def _manage(
        self, arguments: Sequence[str], options: Options, *, check: bool = True, input: str = ""
    ) -> subprocess.CompletedProcess[str]:
        __tracebackhide__ = True
        popen_options = self._popen_options(self._new_name("manage"), options)
        done = run([options.python, *MANAGE[1:], *arguments], input, **popen_options)
        if check and done.returncode:
            raise AssertionError(
                f"{' '.join(arguments)} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
            )
        return done

    def _popen_options(self, name: str, options: Options) -> dict[str, Any]:
        path = self.directory / f"{name}.config"
        path.write_bytes(pickle.dumps(vars(self._config(name, options))))
        own = {CONFIG_VARIABLE: str(path), "TMPDIR": str(self.directory)}
        environment = {**child_environment(), **own, **options.env}
        return {"cwd": self.directory, "env": environment}

    def _config(self, name: str, options: Options) -> Config:
        celery = {
            **self.broker.settings(),
            "broker_connection_retry_on_startup": True,
            "imports": [getattr(module, "__name__", module) for module in options.tasks],
            **({"safeguards": options.safeguards} if options.safeguards else {}),
        }
        return Config(
            name=name,
            directory=self.directory,
            release=options.release,
            plugin=options.plugin,
            bootstep=options.bootstep,
            admin=options.admin,
            psycopg2=options.database == "psycopg2",
            never_hung=options.never_hung,
            apps=tuple(options.apps),
            databases={
                alias: merge(settings, options.database_settings)
                for alias, settings in self.database.settings().items()
            },
            celery=merge(celery, options.celery),
            app_class=options.app_class,
            app_options=options.app_options,
            settings=options.settings,
        )

    def _migrate_template(self, database: DatabaseSettings) -> None:
        # The template outlives this test, so none of the test's own settings may shape it.
        options = Options(
            plugin=self.options.plugin and self.options.migrated,
            admin=self.options.admin,
            apps=self.options.apps,
            python=self.options.python,
            settings={"DATABASES": {"default": database}},
        )
        self._manage(["migrate", "--run-syncdb", "--skip-checks"], options)

    def _create_embedded_tables(self) -> None:
        # Processes that start together would race to create them.
        if self.options.broker == "sqlite":
            self.client.queue_length()
        if self.options.result_backend == "sqlite":
            from celery.backends.database.session import SessionManager

            # Before Celery 5.5, the default manager creates tables once in a process's life.
            self.client.app.backend.ResultSession(SessionManager()).close()

    def _new_name(self, kind: str) -> str:
        return f"{kind}-{next(self._numbers)}"

    def _log(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    def _adopt(self, process: Process) -> Process:
        self.processes.append(process)
        self._cleanup.callback(process.kill)
        return process
