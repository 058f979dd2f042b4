"""Plain Celery tasks that every release has."""

from celery import shared_task

from tests.project.probes import pause_at, record


@shared_task(name="note")
def note(value=None):
    pause_at("note")
    record("note", value)
    return value
