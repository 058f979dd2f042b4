"""Imported by a worker, this turns the minutes that a verdict takes into seconds."""

from celery.signals import worker_init


@worker_init.connect
def hurry(**_):
    from celery_safeguards.db import workers
    from celery_safeguards.worker import audit, deaths, missing, rescue, suspects

    workers.BEAT_EVERY = 0.5
    missing.DRAINS_WITHIN = audit.ASK_EVERY = rescue.SEARCH_EVERY = suspects.LOOK_SELDOM = 1
    deaths.SILENT_IF_CLOSED, deaths.SILENT, deaths.CALM_FOR = 3, 8, 2
    missing.LATE_BY = missing.HAND_OFF_AFTER = 2
