"""Ending a kept message that will not be sent again: it is skipped, or it fails."""

from billiard.einfo import ExceptionInfo  # type: ignore[import-untyped]
from celery.signals import task_failure, task_unknown
from kombu.exceptions import DecodeError

from celery_safeguards import lifecycle
from celery_safeguards.compat.celery import running_as
from celery_safeguards.db.rows import Row
from celery_safeguards.lifecycle import Failure, Skipped
from celery_safeguards.policy import task_sent_as
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import Consumer, Request, Task
from celery_safeguards.worker.backlog import KeptMessage


def finalize(consumer: Consumer, kept: KeptMessage, outcome: Row | Skipped | Exception) -> None:
    """`outcome` is its failed row, the reason to skip it, or why it can have no row."""
    app, message, error = consumer.app, kept.message, kept.problem
    request = message.request(app, data_only=False)
    request.hostname = consumer.hostname
    if isinstance(outcome, Skipped):
        lifecycle.finalize(app, request, outcome)
        return
    if not isinstance(error, Exception):  # It was only far off, and its row was refused.
        assert isinstance(outcome, Exception)
        error = outcome
    if isinstance(outcome, Row):
        reason = (
            f"{outcome.reason}, after {message.header.requeues or 0} requeues. Deploy a worker "
            f"that can run it on queue {message.queue}, or list its name in RENAMED or RETIRED"
        )
        lifecycle.finalize(app, request, Failure(error, reason))
    else:
        lifecycle.finalize(app, request, Failure(error, reason=None))
        log.logger.error(
            "Task %s has failed: this worker cannot run it, and its message cannot be stored (%s).",
            log.label(message.task, message.task_id),
            type(outcome).__name__,
        )
    _notify_as_celery_would(consumer, kept, request, error)


def _notify_as_celery_would(
    consumer: Consumer, kept: KeptMessage, request: Request, error: Exception
) -> None:
    name = kept.message.task
    if isinstance(error, TypeError | DecodeError) and (task := task_sent_as(consumer.app, name)):
        call_failure_handlers(task, request, error)
    else:
        task_unknown.send(
            sender=consumer, message=kept.delivery, exc=KeyError(name), name=name, id=request.id
        )


def call_failure_handlers(task: Task, request: Request, error: Exception) -> None:
    """What Celery would have called, had the task itself raised the error."""
    try:
        raise error
    except Exception:
        info = ExceptionInfo()
    args, kwargs = request.args or [], request.kwargs or {}
    call = {"args": args, "kwargs": kwargs}
    with running_as(task, request):
        with lifecycle.logging_errors(request, "call on_failure"):
            task.on_failure(error, request.id, args, kwargs, info)
        task_failure.send(
            sender=task, task_id=request.id, exception=error, traceback=info.tb, einfo=info, **call
        )
