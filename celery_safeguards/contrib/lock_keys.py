"""Keys for celery-singleton and celery-once that change with each cutoff.

Until a worker skips it, a revoked task holds its lock. Under the same key, the resume's call would
be dropped as its duplicate, and then neither would run.
"""

from collections.abc import Callable
from typing import Any

from celery_safeguards import conf, lineage
from celery_safeguards.contrib import locks
from celery_safeguards.db import transactions
from celery_safeguards.message import Header
from celery_safeguards.revocation import revoking
from celery_safeguards.scopes import Scopes
from celery_safeguards.utils.calls import raise_if_interrupt


def install(task_class: Any, scopes: Scopes) -> None:
    """Give a scoped task such keys, if it takes a lock."""
    for name, method in _methods(task_class.__base__, scopes).items():
        if name not in vars(task_class):
            setattr(task_class, name, method)


def _methods(base: Any, scopes: Scopes) -> dict[str, Callable[..., Any]]:

    def apply_async(task: Any, args: Any = None, kwargs: Any = None, *more: Any, **kw: Any) -> Any:
        with locks.in_era(_era_of_call(task, scopes, args, kwargs, kw)):
            return base.apply_async(task, args, kwargs, *more, **kw)

    def generate_lock(
        task: Any, task_name: str, task_args: Any = None, task_kwargs: Any = None
    ) -> str:
        key = base.generate_lock(task, task_name, task_args, task_kwargs)
        return dated(task, key, task_args, task_kwargs)

    def get_key(task: Any, args: Any = None, kwargs: Any = None) -> str:
        return dated(task, base.get_key(task, args, kwargs), args, kwargs)

    def dated(task: Any, key: str, args: Any, kwargs: Any) -> str:
        era = locks.era.get()
        if era is None and not task.request.called_directly:
            era = locks.era_of(task.request)
        if era is None:  # Somebody frees a lock by hand.
            era = _era_of_call(task, scopes, args, kwargs, {})
        return f"{key}@{era}" if era else key

    if hasattr(base, "singleton_backend"):
        return {"apply_async": apply_async, "generate_lock": generate_lock}
    if hasattr(base, "once_backend"):
        return {"apply_async": apply_async, "get_key": get_key}
    return {}


def _era_of_call(task: Any, rules: Scopes, args: Any, kwargs: Any, options: dict[str, Any]) -> int:
    """The latest cutoff of its scopes, unless the call is itself revoked already."""
    in_atomic = any(opened.in_atomic_block for opened in transactions.open_connections())
    origin, kin = lineage.trace(task.name, options, in_atomic)
    if origin and options.get("retries"):
        return origin.header.era or 0  # It goes on under the lock of its first try.
    scopes = lineage.scopes_of_call(rules, args, kwargs, origin, kin) or []
    header = Header(scopes)
    if origin:
        lineage.inherit_stamps(header, origin, kin, may_gain_scopes=False)
    try:
        cutoffs = revoking.cutoffs_as_seen_here(conf.namespace(task.app), scopes)
    except Exception as error:
        raise_if_interrupt(error)
        return 0  # With the database down, or banned by a test runner, the task is still sent.
    for scope, cutoff in cutoffs.items():
        if (stamp := header.stamp_for(scope)) is not None and cutoff.covers(stamp):
            return 0
    return max((cutoff.instant for cutoff in cutoffs.values()), default=0)
