"""Ending a message that this worker could not run, and that will not be sent again."""

from typing import Any

from celery.signals import task_unknown

from celery_safeguards import conf, endings
from celery_safeguards.db.rows import Row
from celery_safeguards.message import accepted_content
from celery_safeguards.utils import log
from celery_safeguards.worker.arrival import Arrival, Skip


def end(consumer: Any, arrival: Arrival, verdict: Row | Skip | Exception) -> None:
    """`verdict` is its failed row, the reason to skip it, or why it can have no row."""
    app, message, error = consumer.app, arrival.message, arrival.problem
    request = message.request(accepted_content(app, pickle=True))
    request.hostname = consumer.hostname
    if isinstance(verdict, Skip):
        return endings.skip(app, request, *verdict)
    assert isinstance(error, Exception)
    if isinstance(verdict, Row):
        reason = (
            f"{verdict.reason}, after {message.header.requeues or 0} requeues. Deploy a worker "
            f"that can run it on queue {message.queue}, or list its name in RENAMED or RETIRED"
        )
        endings.fail(app, request, error, reason)
    else:
        endings.fail(app, request, error, reason=None)
        log.logger.error(
            "Task %s has failed: this worker cannot run it, and its message cannot be stored (%s).",
            log.label(message.task, message.task_id),
            type(verdict).__name__,
        )
    if isinstance(error, TypeError):
        task = app.tasks.get(conf.settings().renamed.get(message.task)) or app.tasks[message.task]
        return endings.call_failure_handlers(task, request, error)
    task_unknown.send(
        sender=consumer,
        message=arrival.delivery,
        exc=KeyError(message.task),
        name=message.task,
        id=message.task_id,
    )
    return None
