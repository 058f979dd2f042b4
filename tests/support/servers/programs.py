"""Where server programs are found."""

import os
import shutil
from pathlib import Path

CONDA_PREFIXES = Path(os.environ.get("TEST_SERVERS_PREFIX", Path(__file__).parents[3] / ".servers"))


def find_program(name: str) -> Path | None:
    directories = [
        *CONDA_PREFIXES.glob("*/lib/rabbitmq/sbin"),
        *CONDA_PREFIXES.glob("*/bin"),
        # Before PATH, where Debian has a wrapper that switches to the system's RabbitMQ user.
        "/usr/lib/rabbitmq/bin",
        *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True),
        *os.get_exec_path(),
        "/usr/sbin",
    ]
    found = shutil.which(name, path=os.pathsep.join(map(str, directories)))
    return Path(found) if found else None
