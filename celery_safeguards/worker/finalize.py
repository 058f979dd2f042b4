"""Ending a kept message that will not be sent again: it is skipped, or it fails."""

from celery.signals import task_unknown

from celery_safeguards import conf, endings
from celery_safeguards.db.rows import Row
from celery_safeguards.message import accepted_content
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import Consumer, Request
from celery_safeguards.worker.backlog import KeptMessage, Skip


def finalize(consumer: Consumer, kept: KeptMessage, outcome: Row | Skip | Exception) -> None:
    """`outcome` is its failed row, the reason to skip it, or why it can have no row."""
    app, message, error = consumer.app, kept.message, kept.problem
    request = message.request(accepted_content(app, pickle=True))
    request.hostname = consumer.hostname
    if isinstance(outcome, Skip):
        endings.skip(app, request, *outcome)
        return
    assert isinstance(error, Exception)
    if isinstance(outcome, Row):
        reason = (
            f"{outcome.reason}, after {message.header.requeues or 0} requeues. Deploy a worker "
            f"that can run it on queue {message.queue}, or list its name in RENAMED or RETIRED"
        )
        endings.fail(app, request, error, reason)
    else:
        endings.fail(app, request, error, reason=None)
        log.logger.error(
            "Task %s has failed: this worker cannot run it, and its message cannot be stored (%s).",
            log.label(message.task, message.task_id),
            type(outcome).__name__,
        )
    _notify_as_celery_would(consumer, kept, request, error)


def _notify_as_celery_would(
    consumer: Consumer, kept: KeptMessage, request: Request, error: Exception
) -> None:
    name, tasks = kept.message.task, consumer.app.tasks
    if isinstance(error, TypeError):
        task = tasks.get(conf.settings().renamed.get(name, name)) or tasks[name]
        endings.call_failure_handlers(task, request, error)
    else:
        task_unknown.send(
            sender=consumer, message=kept.delivery, exc=KeyError(name), name=name, id=request.id
        )
