"""Imported by a worker, this stops the pruner's regular look at the database's server."""

from celery.signals import worker_init


@worker_init.connect
def prune_seldom(**_):
    from celery_safeguards.worker import retention

    retention.PRUNE_EVERY = retention.COUNT_EVERY = 600
