"""Running a captured task in this thread, through the code that a worker runs it with."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from unittest.mock import patch

from celery import Task, states
from celery.app import trace
from celery.worker.request import Request

from celery_safeguards import lineage, signals
from celery_safeguards.compat.testing import tracing
from celery_safeguards.testing.enqueued import EnqueuedTask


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
    skipped = []

    def note_skip(task_id: str, **_: object) -> None:
        skipped.append(task_id)

    def traced(*args: object) -> object:
        try:
            outcome = trace.build_tracer(task.name, task, app=enqueued.app)(*args)
        except Exception as error:  # From a hook of the task's. Celery would only log it.
            enqueued.state, enqueued.result = states.FAILURE, error
            raise
        failure = outcome.info
        if enqueued.id not in skipped:
            enqueued.state = failure.state if failure else states.SUCCESS
            enqueued.result = failure.retval if failure else outcome.retval
        return outcome

    signals.skipped.connect(note_skip)
    try:
        with _as_in_a_worker(), tracing(task, traced):
            request.execute()
    finally:
        signals.skipped.disconnect(note_skip)


@contextmanager
def _as_in_a_worker() -> Iterator[None]:
    with (
        # A worker's own connections would not see the test's transaction.
        patch.object(lineage, "in_worker", lambda: False),
        # It would look into every database, also those that the test may not use.
        patch("celery_safeguards.tasks.sweep", return_value=0),
    ):
        yield
