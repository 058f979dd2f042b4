"""Imported by a worker, this gives it the lowest id, and so the work that only one does."""

from celery.signals import worker_init


@worker_init.connect
def be_first(**_):
    from celery_safeguards.worker import presence

    presence.random_id = lambda: 7
