"""Imported by a worker, this makes a resume of a few tasks a large one."""

from celery.signals import worker_init

WINDOW = 8


@worker_init.connect
def shrink(**_):
    from celery_safeguards.revocation import resuming

    resuming.WINDOW = WINDOW
