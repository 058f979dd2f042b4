"""Putting a task that has not begun back on its queue, as it came and with no database."""

from functools import partial
from typing import Any

from celery import Task

from celery_safeguards import running
from celery_safeguards.message import Header
from celery_safeguards.producer import recorder
from celery_safeguards.producer.capture import VERBATIM
from celery_safeguards.relay import publisher


def send_back(task: Any, countdown: float) -> None:
    """Return once the broker has it, or raise."""
    again = task.signature_from_request(countdown=countdown)
    options = {**again.options, VERBATIM: True}
    for name in ("argsrepr", "kwargsrepr"):  # The caller may have hidden its arguments with these.
        options[name] = task.request.get(name)
    # Not the task's own method: celery-singleton would take this for a duplicate.
    send = partial(Task.apply_async, task, again.args, again.kwargs)
    broker = publisher.for_callers(task.app)
    message, _ = recorder.record(send, task.app, broker.template, options)
    if message is None:
        return  # The app's own `amqp_cls` has published it.
    message.header = Header.load(running.header_of(task.request))
    report = broker.publish([message])
    if not report.sent:
        raise ConnectionError(report.outage or report.refused[0][1])
