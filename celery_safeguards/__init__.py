"""Safeguards for Celery tasks in Django projects: deploys, transactions and late clean-ups."""

from celery_safeguards.producer.capture import immediately
from celery_safeguards.revocation.check import is_revoked
from celery_safeguards.revocation.pausing import pause, pending, resume
from celery_safeguards.revocation.revoking import now, revoke
from celery_safeguards.revocation.skipping import Skip
from celery_safeguards.task import safe_task
from celery_safeguards.task_types import SafeTask
from celery_safeguards.worker.bootstep import SafeguardsStep

__all__ = [
    "SafeTask",
    "SafeguardsStep",
    "Skip",
    "immediately",
    "is_revoked",
    "now",
    "pause",
    "pending",
    "resume",
    "revoke",
    "safe_task",
]
