"""The revocation task."""

from typing import Any

from celery_safeguards.decorator import safe_task
from celery_safeguards.revocation.cutoffs import CutoffLike
from celery_safeguards.revocation.revoking import revoke
from celery_safeguards.scopes import validated
from celery_safeguards.sweep.sweeping import sweep


def _revoke_and_enqueue(task: Any, args: Any = None, kwargs: Any = None, **options: Any) -> Any:
    """Record the cutoff now, so that a pause holds even while this task's queue is backlogged."""
    args, kwargs = args or (), dict(kwargs or {})
    task.__header__(*args, **kwargs)
    cutoff = revoke(args[0] if args else kwargs["scope"], created_before=kwargs["created_before"])
    if kwargs["created_before"] is not None:
        # As recorded: one that was slightly ahead must not reach further when the task runs.
        kwargs["created_before"] = cutoff.isoformat()
    return super(type(task), task).apply_async(args, kwargs, **options)


@safe_task(name="celery_safeguards.tasks.revoke_scope", bind=True, apply_async=_revoke_and_enqueue)
def revoke_scope(self: Any, scope: str, *, created_before: CutoffLike | None) -> int:
    """`revoke`, and then take the revoked messages out of the queues. Returns how many."""
    revoke(scope, created_before=created_before)
    return sweep(self.app, validated(scope), self.request.hostname)
