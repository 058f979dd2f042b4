"""Imported by a worker, this lets a test stop a long result between its length and its content."""

from billiard.connection import Connection

from celery_safeguards import safe_task
from tests.project.probes import pause_at

LONG = 20_000
_send = Connection._send


def send(connection, content, *args):
    if len(content) > LONG:
        pause_at("pipe")
    return _send(connection, content, *args)


@safe_task(name="tracking.long_error")
def long_error():
    Connection._send = send
    raise ValueError("x" * LONG)
