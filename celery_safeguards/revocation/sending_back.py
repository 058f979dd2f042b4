"""Putting a task that has not begun back on its queue, as it came and with no database."""

from functools import partial

import celery
from kombu.exceptions import EncodeError

from celery_safeguards import lineage
from celery_safeguards.compat import recorder
from celery_safeguards.message import PICKLE, Header, Message, accepted_content
from celery_safeguards.relay import publisher
from celery_safeguards.utils.protocols import Task


def send_back(task: Task, countdown: float) -> None:
    """Return once the broker has it, or raise."""
    if (message := message_of(task, countdown)) is None:
        return
    # Only with a claim is it harmless if the task both stays here and arrives after all.
    may_leave = message.header.once is not None
    result = publisher.for_callers(task.app).publish([message], may_leave=may_leave)
    if not result.sent:
        raise ConnectionError(result.outage or result.refused[0][1])


def message_of(task: Task, countdown: float | None = None) -> Message | None:
    """The running task's message, made anew. None if the app's own `amqp_cls` has published it."""
    again = task.signature_from_request(countdown=countdown)
    options = dict(again.options)
    for name in ("argsrepr", "kwargsrepr"):  # The caller may have hidden its arguments with these.
        options[name] = task.request.get(name)
    # Not the task's own method: celery-singleton would take this for a duplicate.
    send = partial(celery.Task.apply_async, task, again.args, again.kwargs)
    broker = publisher.for_callers(task.app)
    record = partial(recorder.record, send, task.app, task.name, broker.template)
    try:
        message = record(options).message
    except EncodeError:  # Its caller chose another serializer, and the request does not say which.
        if PICKLE not in accepted_content(task.app, data_only=False):
            raise
        message = record({**options, "serializer": "pickle"}).message
    if message is not None:
        message.header = Header.load(lineage.header_of(task.request))
    return message
