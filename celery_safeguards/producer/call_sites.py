"""`ALL_TASKS="warn"`: naming the user's line that sends a task inside a transaction."""

import sys
from types import FrameType

from celery_safeguards.utils import log
from celery_safeguards.utils.text import printable

_LIBRARIES = frozenset(
    {
        "celery",
        "celery_once",
        "celery_safeguards",
        "celery_singleton",
        "ddtrace",
        "sentry_sdk",
        "tenant_schemas_celery",
    }
)
# A project's own base class may override these, and every call then passes through one line.
_SENDING_METHODS = frozenset({"apply_async", "delay", "send_task"})
_warned: set[tuple[str, int, str]] = set()


def warn(task_name: str) -> None:
    frame = sys._getframe()
    while frame.f_back and _only_passes_it_on(frame):
        frame = frame.f_back
    call = (frame.f_code.co_filename, frame.f_lineno, printable(task_name))
    if call not in _warned:
        _warned.add(call)
        log.logger.warning(
            "%s:%d sends task %s inside a transaction. With ALL_TASKS=True it would wait for the "
            "commit.",
            *call,
        )


def _only_passes_it_on(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in _LIBRARIES or frame.f_code.co_name in _SENDING_METHODS
