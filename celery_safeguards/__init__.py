"""Safeguards for Celery tasks in Django projects: deploys, transactions and late clean-ups."""

from celery_safeguards import inspection  # noqa: F401  Registers `celery inspect safeguards`.
from celery_safeguards.bootstep import SafeguardsStep
from celery_safeguards.commit.sending import immediately
from celery_safeguards.decorator import SafeTask, safe_task
from celery_safeguards.revocation.gate import is_revoked
from celery_safeguards.revocation.revoking import now, revoke

__all__ = [
    "SafeTask",
    "SafeguardsStep",
    "immediately",
    "is_revoked",
    "now",
    "revoke",
    "safe_task",
]
