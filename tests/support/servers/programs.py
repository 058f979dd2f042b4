"""Where server programs are found."""

import os
import shutil
import sysconfig
from pathlib import Path

_IN_CHECKOUT = Path(__file__).parents[3] / ".servers"
CONDA_PREFIXES = Path(os.environ.get("TEST_SERVERS_PREFIX", _IN_CHECKOUT)).absolute()
#: It embeds the Python that built it, so only this environment's own will do.
UWSGI = Path(sysconfig.get_path("scripts")) / "uwsgi"


class ServerMissing(Exception):
    """The server is not installed, or cannot be run from where it is."""


def find_program(name: str) -> Path | None:
    directories = [
        *CONDA_PREFIXES.glob("*/lib/rabbitmq/sbin"),
        *CONDA_PREFIXES.glob("*/bin"),
        *_system_directories(),
    ]
    found = shutil.which(name, path=os.pathsep.join(map(str, directories)))
    return Path(found) if found else None


def find_uwsgi() -> Path:
    if not UWSGI.exists():
        raise ServerMissing("uWSGI is not installed in this environment: `pip install uwsgi`")
    return UWSGI


def _system_directories() -> list[str | Path]:
    return [
        # Before PATH, where Debian has a wrapper that switches to the system's RabbitMQ user.
        "/usr/lib/rabbitmq/bin",
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
        *os.get_exec_path(),
        "/usr/sbin",
    ]
