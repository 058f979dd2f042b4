"""The environment of the project's processes."""

import os
from pathlib import Path

from tests.support.servers.sqs import DUMMY_AWS_ENVIRONMENT

ROOT = Path(__file__).parents[2]

# These would override a test's settings, and could name somebody's real servers.
FOREIGN_PREFIXES = ("AWS_", "CELERY_", "OTEL_", "PGHOST", "PGSERVICE", "SENTRY_")


def isolate_this_process() -> None:
    for name in [name for name in os.environ if name.startswith(FOREIGN_PREFIXES)]:
        del os.environ[name]
    os.environ.update(DUMMY_AWS_ENVIRONMENT)


def child_environment() -> dict[str, str]:
    # Without cached bytecode, each process takes several times as long to start.
    dropped = (*FOREIGN_PREFIXES, "PYTHONDONTWRITEBYTECODE")
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith(dropped)},
        **DUMMY_AWS_ENVIRONMENT,
        "C_FORCE_ROOT": "1",
        "DJANGO_SETTINGS_MODULE": "tests.project.settings",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
    }
