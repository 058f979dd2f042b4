"""`raise Skip("reason")`."""

from functools import cache

from celery.app.task import Context
from celery.exceptions import Ignore, TaskRevokedError
from celery.signals import task_postrun

from celery_safeguards import lifecycle, lineage
from celery_safeguards.utils.protocols import Task
from celery_safeguards.utils.text import printable

MAX_REASON_LENGTH = 2000


# An `Ignore`, since no `autoretry_for` catches that.
class Skip(Ignore):  # type: ignore[misc]
    """Raised by a task's own guard. The task ends as a revoked one does, with this reason."""

    def __init__(self, reason: str) -> None:
        self.reason = printable(str(reason), MAX_REASON_LENGTH)
        super().__init__(TaskRevokedError(self.reason))
        _listen()

    def __str__(self) -> str:
        return self.reason

    @property
    def ending(self) -> lifecycle.Skipped:
        return lifecycle.Skipped("guard", self.reason)


@cache
def _listen() -> None:
    """Only now, so that a project which never raises it pays nothing."""
    task_postrun.connect(_end)


def _end(task: Task, retval: object, **_: object) -> None:
    if not isinstance(retval, Skip):
        return
    request = Context(vars(task.request), task=task.name)
    if lineage.is_inline(request):  # `apply()` stores no result, and is in no workflow.
        lifecycle.announce(request, retval.ending)
    else:
        lifecycle.finalize(task.app, request, retval.ending)
