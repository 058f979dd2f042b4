"""Running a captured task in this thread, through the code that a worker runs it with."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

from celery import Task, states
from celery.app import trace
from celery.exceptions import TaskRevokedError
from celery.worker.request import Request

from celery_safeguards import lifecycle, lineage
from celery_safeguards.claim import Paused, cause_of_skip
from celery_safeguards.compat.testing import tracing
from celery_safeguards.message import Message
from celery_safeguards.revocation import suspending
from celery_safeguards.testing.enqueued import PAUSED, EnqueuedTask


def task_of(enqueued: EnqueuedTask) -> Task:
    app = enqueued.app
    if enqueued.name not in app.tasks:
        app.loader.import_default_modules()
    if enqueued.name not in app.tasks:
        raise LookupError(
            f"Cannot run {enqueued}: this project has no task of that name. If it is another "
            "service's, run() the other tasks by name or by queue."
        )
    return app.tasks[enqueued.name]


def run(task: Task, enqueued: EnqueuedTask) -> None:
    """Sets its `state` and `result`."""
    request = Request(
        enqueued.message,
        app=enqueued.app,
        task=task,
        body=deepcopy(enqueued.body),
        headers=enqueued.headers,
        decoded=True,
    )
    enqueued.state = states.REVOKED  # Unless it starts: it may have expired.

    def traced(*args: object) -> object:
        try:
            outcome = trace.build_tracer(task.name, task, app=enqueued.app)(*args)
        except Exception as error:  # From a hook of the task's. Celery would only log it.
            enqueued.state, enqueued.result = states.FAILURE, error
            raise
        failure = outcome.info
        raised = failure and failure.retval
        if isinstance(raised, Paused):
            enqueued.state = PAUSED
        elif cause := cause_of_skip(raised):
            enqueued.result = cause
        else:
            enqueued.state = failure.state if failure else states.SUCCESS
            enqueued.result = failure.retval if failure else outcome.retval
        return outcome

    with _as_in_a_worker(), tracing(task, traced):
        request.execute()


def skip_revoked_id(enqueued: EnqueuedTask) -> None:
    message = Message.received(enqueued.app, enqueued.message, enqueued.queue)
    with _as_in_a_worker():
        request = message.request(enqueued.app, data_only=False)
        lifecycle.finalize(enqueued.app, request, lifecycle.REVOKED_BY_ID)
    enqueued.state, enqueued.result = (
        states.REVOKED,
        TaskRevokedError(lifecycle.REVOKED_BY_ID.reason),
    )


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    with (
        # A worker's own connections would not see the test's transaction.
        patch.object(lineage, "in_worker", lambda: False),
        # A paused task waits among the captured ones.
        patch.object(suspending, "store"),
        # It would look into every database, also those that the test may not use.
        patch("celery_safeguards.tasks.sweep", return_value=0),
    ):
        yield
