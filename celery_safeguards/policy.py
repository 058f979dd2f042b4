"""Which safeguards a task asked for."""

from dataclasses import dataclass
from typing import Any

from celery import Celery

from celery_safeguards import conf
from celery_safeguards.scopes import Scopes


@dataclass(frozen=True)
class Policy:
    scopes: Scopes | None = None
    on_commit: bool = True
    durable: bool = True
    once: bool = False


def policy_of(task: Any) -> Policy | None:
    """None for a task that is not a `safe_task`, or that this process does not know."""
    policy: Policy | None = getattr(task, "safeguards_policy", None)
    return policy


def waits_for_commit(task: Any) -> bool:
    policy = policy_of(task)
    return policy.on_commit if policy else conf.settings().all_tasks is True


def scopes_of(task: Any) -> Scopes | None:
    policy = policy_of(task)
    return policy.scopes if policy else None


def find_task(app: Celery, name: str) -> Any:
    return app.tasks.get(name) if app.finalized or app.autofinalize else None
