"""Imported by a worker, this lets a test stop a task between its check and its write."""

from celery_safeguards.revocation import check
from tests.project.probes import pause_at

stock = check.suspend


def suspend(*args):
    pause_at("suspending")
    stock(*args)


check.suspend = suspend
