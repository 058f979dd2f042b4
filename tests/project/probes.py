"""For code that runs in a worker or a producer: report to the test, and obey it."""

import os
import signal
from typing import Any, NoReturn

from celery import current_task

from tests.project.config import config
from tests.support.gates import Gate
from tests.support.ledger import Ledger

RELEASE = config.release


def record(event: str, value: Any = None, /, **fields: Any) -> None:
    """Add to the ledger, with `release`, `process` and, inside a task, `task_id`."""
    task_id = current_task.request.id if current_task else None
    context = {"value": value, "release": RELEASE, "process": config.name, "task_id": task_id}
    Ledger(config.directory / "ledger").record(event, **{**context, **fields})


def pause_at(name: str) -> None:
    """Block here while the test holds the gate of this name."""
    Gate(config.directory, name).pass_through()


def die(*args: Any, **kwargs: Any) -> NoReturn:
    """`kill -9` this process. Takes any arguments, so it can be a callback or a receiver."""
    os.kill(os.getpid(), signal.SIGKILL)
