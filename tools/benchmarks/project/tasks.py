"""A task that does nothing, and two that time a run of them in a worker of one process."""

import json
import sys
from pathlib import Path
from time import monotonic

from celery import shared_task

_ran: list[int] = []
_started_at = 0.0


def no_op(serial: int, text: str = "") -> None:
    _ran.append(serial)


plain = shared_task(name="plain")(no_op)


@shared_task(name="start_clock")
def start_clock() -> None:
    global _started_at
    _started_at = monotonic()


@shared_task(name="stop_clock")
def stop_clock(path: str) -> None:
    report = {
        "started_at": _started_at,
        "ended_at": monotonic(),
        "ran": _ran,
        "has_plugin": "celery_safeguards" in sys.modules,
    }
    draft = Path(f"{path}.draft")
    draft.write_text(json.dumps(report))
    draft.rename(path)
    _ran.clear()
