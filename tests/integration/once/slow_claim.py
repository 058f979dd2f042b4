"""A gate in the pool, just before a claim."""

from celery_safeguards.worker import start
from tests.project.probes import pause_at

claim = start._claim_unless_away


def paused(*args):
    pause_at("claim")
    return claim(*args)


start._claim_unless_away = paused
