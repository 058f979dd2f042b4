"""The revocation task."""

from typing import Any

from celery.exceptions import SoftTimeLimitExceeded

from celery_safeguards.compat.consumer import argument_check_of_delay
from celery_safeguards.db.schema import NotMigrated
from celery_safeguards.producer import hooks
from celery_safeguards.revocation.cutoffs import CutoffLike
from celery_safeguards.revocation.revoking import revoke
from celery_safeguards.scopes import validated
from celery_safeguards.task import safe_task
from celery_safeguards.utils.protocols import Args, Kwargs, Task


def _revoke_and_enqueue(
    task: Any, args: Args | None = None, kwargs: Kwargs | None = None, **options: object
) -> object:
    """Record the cutoff now, so that a pause holds even while this task's queue is backlogged."""
    hooks.install_for_waiting()
    if options.get("retries"):  # It records the cutoff when it runs, and the database may be away.
        return super(type(task), task).apply_async(args, kwargs, **options)
    args, kwargs = args or (), dict(kwargs or {})
    if check := argument_check_of_delay(task):
        check(*args, **kwargs)
    cutoff = revoke(args[0] if args else kwargs["scope"], created_before=kwargs["created_before"])
    if kwargs["created_before"] is not None:
        # As recorded: one that was slightly ahead must not reach further when the task runs.
        kwargs["created_before"] = cutoff.isoformat()
    return super(type(task), task).apply_async(args, kwargs, **options)


@safe_task(
    name="celery_safeguards.tasks.revoke_scope",
    bind=True,
    apply_async=_revoke_and_enqueue,
    # Each database, broker and result backend has errors of its own for an outage.
    autoretry_for=(Exception,),
    dont_autoretry_for=(TypeError, ValueError, NotMigrated, SoftTimeLimitExceeded),
    max_retries=30,
    retry_backoff=True,
    retry_backoff_max=60,
    retry_jitter=False,
)
def revoke_scope(self: Task, scope: str, *, created_before: CutoffLike | None) -> int:
    """`revoke`, and then take the revoked messages out of the queues. Returns how many."""
    revoke(scope, created_before=created_before)
    return sweep(self, validated(scope))


def sweep(task: Task, scope: str) -> int:
    # Here, since every web process imports this module.
    from celery_safeguards.revocation.sweep.broker import Busy
    from celery_safeguards.revocation.sweep.sweeping import sweep_scope

    try:
        return sweep_scope(task.app, scope, task.request.hostname)
    except Busy:
        if task.request.retries < task.max_retries:
            raise  # To be retried.
        return 0  # The workers' check will do.
