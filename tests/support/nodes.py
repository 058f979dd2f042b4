"""pytest-celery's nodes, over local processes in place of Docker containers."""

import signal
from typing import Any

from celery import Celery
from pytest_celery import CeleryTestContainer, CeleryTestWorker

from tests.support.process import Process
from tests.support.servers import Server
from tests.support.waiting import TIMEOUT


class LocalContainer(CeleryTestContainer):
    """`process` is None for an embedded broker or backend."""

    def __init__(self, process: Process | Server | None, url: str | None = None) -> None:
        self.process = process
        self._url = url

    @property
    def name(self) -> str:
        return getattr(self.process, "name", type(self.process).__name__)

    @property
    def celeryconfig(self) -> dict[str, Any]:
        return {"url": self._url, "host_url": self._url}

    @property
    def status(self) -> str:
        return "running" if self.ready() else "exited"

    def ready(self) -> bool:
        return self.process is None or self.process.running

    def logs(self) -> str:
        return self.process.logs() if self.process else ""

    def kill(self, signal: str | int = "SIGKILL") -> None:
        if signal in ("SIGKILL", 9):
            self.process.kill()
        else:
            self.process.stop()

    def restart(self, timeout: float | None = None) -> None:
        self.process.stop()
        self.process.start()

    def reload(self) -> None:
        """There is no cached state to refresh."""


class Worker(CeleryTestWorker):
    """`kill()` is `kill -9` of the worker and its pool; `stop()` is a warm shutdown."""

    def __init__(self, process: Process, app: Celery) -> None:
        super().__init__(LocalContainer(process), app)
        self.process = process
        self._ready_file = process.log.with_suffix(".ready")

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def running(self) -> bool:
        return self.process.running

    def hostname(self) -> str:
        return f"{self.name()}@localhost"

    def start(self, *, wait: bool = True) -> None:
        self._ready_file.unlink(missing_ok=True)
        self.process.start()
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self.process.wait_until_ready(self._ready_file.exists)

    def begin_stop(self) -> None:
        self.process.send_signal(signal.SIGTERM)

    def stop(self, timeout: float = TIMEOUT) -> int | None:
        return self.process.stop(timeout=timeout)

    def wait_for_exit(self, timeout: float = TIMEOUT) -> int:
        return self.process.wait(timeout)

    def restart(self) -> None:
        # The inherited method would make the client the current app of pytest's process.
        self.stop()
        self.start()

    def wait_for_log(
        self, log: str, message: str = "", timeout: float = TIMEOUT, *, count: int = 1
    ) -> None:
        __tracebackhide__ = True
        self.process.wait_for_log(log, count=count, timeout=timeout)

    def ping(self, timeout: float = 5) -> bool:
        return bool(self.app.control.ping([self.hostname()], timeout=timeout))
