"""The life cycle that all servers share."""

import contextlib
import os
import pwd
import shutil
import signal
import stat
import tempfile
from pathlib import Path
from typing import Any

from tests.support import reaper
from tests.support.ports import HOST, Port, is_listening
from tests.support.process import START_TIMEOUT, Process
from tests.support.servers.programs import ServerMissing, find_program

#: Set during a unit test. It is in the environment so that the test's child processes obey it too.
FORBIDDEN_VARIABLE = "TEST_SERVERS_FORBIDDEN"
FORBIDDEN = "A test under tests/unit cannot use a server or a site: move it to tests/integration."


class Server:
    """Keeps its port and its data across `stop`, `kill` and `start`, until `close`."""

    program: str
    debian_package: str
    conda_package: str
    refuses_root = False
    stop_signal = signal.SIGTERM
    host = HOST

    def __init__(self) -> None:
        if os.environ.get(FORBIDDEN_VARIABLE):
            raise RuntimeError(FORBIDDEN)
        if reason := self.why_unavailable():
            raise ServerMissing(reason)
        self._cleanup = contextlib.ExitStack()
        self._process: Process | None = None
        self.port = self._reserve_port()
        self.directory = Path(tempfile.mkdtemp(prefix=f"safeguards-{self.program}-"))
        reaper.watch("directory", self.directory)
        self._cleanup.callback(reaper.forget, "directory", self.directory)
        self._cleanup.callback(shutil.rmtree, self.directory, ignore_errors=True)
        self._account: dict[str, Any] = {}
        if self.refuses_root and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(self.directory, nobody.pw_uid, nobody.pw_gid)

    @classmethod
    def is_installed(cls) -> bool:
        return find_program(cls.program) is not None

    @classmethod
    def how_to_install(cls) -> str:
        return (
            f"{cls.__name__} is not installed: install micromamba and run `make servers`, "
            f"or `sudo apt-get install {cls.debian_package}`"
        )

    @classmethod
    def why_unavailable(cls) -> str | None:
        if not cls.is_installed():
            return cls.how_to_install()
        if cls.refuses_root and os.geteuid() == 0:
            for directory in find_program(cls.program).parents:
                if not directory.stat().st_mode & stat.S_IXOTH:
                    return (
                        f"{cls.__name__} refuses root, and `nobody` cannot enter {directory}: "
                        "set TEST_SERVERS_PREFIX to a public directory and run `make servers`"
                    )
        return None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.running

    def start(self) -> None:
        """Start the server unless it is running, and wait until it answers."""
        if self._process is None:
            self._initialize()
            self._process = self._new_process(self.program, *self._arguments())
        if not self.running:
            self._process.start()
        self._process.wait_until_ready(self._is_ready)

    def stop(self) -> None:
        if self._process:
            self._process.stop(self.stop_signal, START_TIMEOUT)

    def kill(self) -> None:
        if self._process:
            self._process.kill()

    def restart(self) -> None:
        self.stop()
        self.start()

    def logs(self) -> str:
        return self._process.logs() if self._process else ""

    def close(self) -> None:
        """End the server and delete its data."""
        self._cleanup.close()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _initialize(self) -> None:
        """Prepare the directory, before the first start."""

    def _arguments(self) -> list[object]:
        return []

    def _environment(self) -> dict[str, str]:
        return {}

    def _is_ready(self) -> bool:
        return is_listening(self.port)

    def _reserve_port(self) -> int:
        port = Port()
        self._cleanup.callback(port.release)
        return port.number

    def _locate(self, program: str) -> Path:
        return find_program(program)

    def _new_process(self, program: str, *arguments: object) -> Process:
        path = self._locate(program)
        environment = {
            "PATH": os.pathsep.join([str(path.parent), *os.get_exec_path()]),
            "HOME": str(self.directory),
            "LANG": "C.UTF-8",
            **self._environment(),
        }
        log = self.directory / f"{program}.log"
        process = Process(
            [path, *arguments], log, cwd=self.directory, env=environment, **self._account
        )
        self._cleanup.callback(process.kill)
        return process

    def _run(self, program: str, *arguments: object) -> None:
        process = self._new_process(program, *arguments)
        process.start()
        if process.wait(START_TIMEOUT):
            raise RuntimeError(f"{program} failed:\n{process.logs()}")
