"""Imported by a worker, this has it compare its rows with its tasks many times a second."""

from celery.signals import worker_init


@worker_init.connect
def hurry(**_):
    from celery_safeguards.worker import reporter

    reporter.RECONCILE_EVERY = 0.1
