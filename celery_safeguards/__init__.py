"""Safeguards for Celery tasks in Django projects: deploys, transactions and late clean-ups."""

from celery_safeguards.producer.capture import immediately
from celery_safeguards.revocation.check import is_revoked
from celery_safeguards.revocation.revoking import now, revoke
from celery_safeguards.task import safe_task
from celery_safeguards.task_types import SafeTask
from celery_safeguards.worker.bootstep import SafeguardsStep

__all__ = [
    "SafeTask",
    "SafeguardsStep",
    "immediately",
    "is_revoked",
    "now",
    "revoke",
    "safe_task",
]
