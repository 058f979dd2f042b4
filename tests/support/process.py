"""A child process with a log file, which can be stopped, killed and started again."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil

from tests.support import fork_server, reaper
from tests.support.waiting import TIMEOUT, wait_until

START_TIMEOUT = 120.0


def run(command: Sequence[str], input: str, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run it to its end, and capture its output."""
    with TemporaryFile("w+") as stdin, TemporaryFile("w+") as out, TemporaryFile("w+") as errors:
        stdin.write(input)
        stdin.seek(0)
        child = fork_server.popen(command, stdin=stdin, stdout=out, stderr=errors, **options)
        reaper.watch("group", child.pid)
        try:
            wait_until(lambda: child.poll() is not None, f"{command} to end", timeout=START_TIMEOUT)
        finally:
            child.send_signal(signal.SIGKILL)
            reaper.forget("group", child.pid)
        out.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(command, child.wait(), out.read(), errors.read())


class Process:
    def __init__(self, command: Sequence[object], log: Path, **popen_options: Any) -> None:
        self.command = [str(part) for part in command]
        self.log = log
        self.name = log.stem
        self._popen_options = popen_options
        self._popen: fork_server.Forked | subprocess.Popen[bytes] | None = None
        self._has_group = False

    @property
    def pid(self) -> int:
        return self._popen.pid

    @property
    def running(self) -> bool:
        return self._popen is not None and self._popen.poll() is None

    def start(self) -> None:
        if self.running:
            raise RuntimeError(f"{self.name} is already running")
        self.kill()
        with self.log.open("ab") as log, Path(os.devnull).open("rb") as nothing:
            streams = {"stdin": nothing, "stdout": log, "stderr": log}
            self._popen = fork_server.popen(self.command, **streams, **self._popen_options)
        self._has_group = True
        reaper.watch("group", self.pid)

    def wait_until_ready(self, is_ready: Callable[[], Any]) -> None:
        wait_until(
            lambda: not self.running or is_ready(),
            f"{self.name} to start",
            timeout=START_TIMEOUT,
            show=self.logs,
        )
        if not self.running:
            raise RuntimeError(f"{self.name} exited with {self.wait()} at start:\n{self.logs()}")

    def send_signal(self, number: int) -> None:
        """Signal the main process alone."""
        if self.running:
            self._popen.send_signal(number)

    def wait(self, timeout: float = TIMEOUT) -> int:
        """Wait for the process to exit, and return its exit code."""
        wait_until(
            lambda: not self.running, f"{self.name} to exit", timeout=timeout, show=self.logs
        )
        # Let go of the group now: its id is free for another process to take.
        self.kill()
        return self._popen.returncode

    def stop(self, number: int = signal.SIGTERM, timeout: float = TIMEOUT) -> int | None:
        """Ask the process to exit, and return its exit code."""
        if self._popen is None:
            return None
        self.send_signal(number)
        try:
            return self.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        """`kill -9` the process and all that it started."""
        if not self._has_group:
            return
        # PostgreSQL's and Erlang's children leave the process group.
        children = []
        with contextlib.suppress(psutil.NoSuchProcess):  # It may be exiting by itself.
            children = psutil.Process(self.pid).children(recursive=True) if self.running else []
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self._popen.wait()
        self._has_group = False
        reaper.forget("group", self.pid)
        wait_until(lambda: all(map(_has_ended, children)), f"the children of {self.name} to end")

    def logs(self) -> str:
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def wait_for_log(self, text: str, *, count: int = 1, timeout: float = TIMEOUT) -> None:
        __tracebackhide__ = True
        wait_until(
            lambda: self.logs().count(text) >= count,
            f"{self.name} to log {text!r} {count} time(s)",
            timeout=timeout,
            show=self.logs,
        )


def _has_ended(process: psutil.Process) -> bool:
    try:
        # A zombie keeps its sockets open until its last thread is gone.
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
    except psutil.NoSuchProcess:
        return True
