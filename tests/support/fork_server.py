"""Forks the project's processes from one that has imported their libraries, to start them sooner.

Ours is not among those libraries. multiprocessing's fork server would skip a process's `atexit`.
"""

import contextlib
import functools
import gc
import os
import pickle
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import IO, Any

ROOT = Path(__file__).parents[2]
# Not Celery's consumer: Sentry must patch a function before that imports it.
LIBRARIES = (
    *("celery.bin.celery", "celery.apps.worker", "celery.app.amqp", "celery.app.control"),
    *("celery.backends.rpc", "celery.concurrency.prefork", "kombu.transport.pyamqp"),
    *("django.conf.urls", "django.core.management", "django.core.management.commands.migrate"),
    *("django.db.backends.base.base", "django.db.models", "django.db.models.sql.compiler"),
    *("django.template.defaulttags", "django.utils.log", "django.views.generic"),
    *("psutil", "pytest"),
    # `make bare` has none from here on.
    *("redis", "celery.backends.redis", "kombu.transport.redis", "psycopg", "cffi.cparser"),
)
PROGRAMS = ("celery", "django", "tests.project.producer")
#: No library reads these variables as it is imported.
READ_LATE = ("DJANGO_SETTINGS_MODULE", "PYTEST_", "PYTHONPATH", "TEST_", "TMPDIR")
MAX_REQUEST_BYTES = 2**17


def popen(command: Sequence[str], **options: Any) -> "Forked | subprocess.Popen[bytes]":
    """Start it in a session of its own. Its three standard streams must be open files."""
    if _can_fork(command, options.get("env") or {}):
        return Forked(command, **options)
    return subprocess.Popen(command, start_new_session=True, **options)


def _can_fork(command: Sequence[str], env: Mapping[str, str]) -> bool:
    return (
        "PYTEST_VERSION" in os.environ  # Benchmarks measure processes as users start them.
        and any(list(command[:3]) == [sys.executable, "-m", program] for program in PROGRAMS)
        # These pools patch the standard library before any import.
        and not any("gevent" in part or "eventlet" in part for part in command)
        and all(name.startswith(READ_LATE) for name, _ in env.items() ^ _environment().items())
    )


class Forked:
    """As much of `subprocess.Popen` as `Process` uses."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        stdin: IO[Any],
        stdout: IO[Any],
        stderr: IO[Any],
        env: Mapping[str, str],
        cwd: Path = ROOT,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.returncode: int | None = None
        report, theirs = os.pipe()
        files = [theirs, stdin.fileno(), stdout.fileno(), stderr.fileno(), *pass_fds]
        request = pickle.dumps((command[2:], cwd, env, [0, 1, 2, *pass_fds]))
        socket.send_fds(_server(), [request], files)
        os.close(theirs)
        self._report = os.fdopen(report, "rb", buffering=0)
        self.pid = int(self._report.readline())

    def poll(self) -> int | None:
        is_known = self.returncode is not None
        return self.wait() if is_known or select.select([self._report], [], [], 0)[0] else None

    def wait(self) -> int:
        if self.returncode is None:
            with self._report:
                self.returncode = int(self._report.readline())
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


@functools.cache
def _environment() -> dict[str, str]:
    from tests.support.environment import child_environment  # The server must not import it.

    return child_environment()


@functools.cache
def _server() -> socket.socket:
    """It ends when we do, since its socket closes."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-m", __name__]
        subprocess.run(command, stdin=theirs, env=_environment(), cwd=ROOT, check=True)
    return ours


def _serve() -> tuple[bytes, list[int]]:
    """Returns only in a new process, with its request and files."""
    with socket.socket(fileno=os.dup(0)) as requests:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            request, files, _, _ = socket.recv_fds(requests, MAX_REQUEST_BYTES, 8)
            if not request:
                os._exit(0)
            if os.fork() == 0:
                break
            for file in files:
                os.close(file)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    report, *files = files
    if pid := os.fork():  # This one stays, to report the exit code.
        for file in files:
            os.close(file)
        try:
            os.write(report, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.setsid()
    os.write(report, b"%d\n" % os.getpid())
    os.close(report)
    return request, files


def _become(request: bytes, files: list[int]) -> None:
    arguments, cwd, env, numbers = pickle.loads(request)
    spare = range(max(files + numbers) + 1, sys.maxsize)  # A file may have another's number.
    for sources, targets in ((files, spare), (spare[: len(files)], numbers)):
        for source, target in zip(sources, targets, strict=False):
            os.dup2(source, target)
            os.close(source)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    installed = [path for path in sys.path if path != str(ROOT)]
    sys.path[:] = [str(cwd), *env["PYTHONPATH"].split(os.pathsep), *installed]
    sys.argv[:] = arguments
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    with contextlib.suppress(ModuleNotFoundError):
        for library in LIBRARIES:
            import_module(library)
    gc.freeze()
    if os.fork():
        os._exit(0)
    os.setsid()
    _become(*_serve())
