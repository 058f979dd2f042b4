"""Keys for celery-singleton and celery-once that change with each cutoff.

Until a worker skips it, a revoked task holds its lock. Under the same key, the resume's call would
be dropped as its duplicate, and then neither would run. So a key ends in its lock generation: the
latest cutoff of the task's scopes.
"""

from collections.abc import Callable
from typing import Any

from django.db import Error

from celery_safeguards import conf, lineage
from celery_safeguards.contrib import locks
from celery_safeguards.db import transactions
from celery_safeguards.db.connections import BANS_ON_QUERIES
from celery_safeguards.message import Header
from celery_safeguards.revocation import revoking
from celery_safeguards.scopes import Scopes
from celery_safeguards.utils.calls import raise_if_interrupt, setting
from celery_safeguards.utils.protocols import Args, Kwargs, Task


def install(task_class: type, scopes: Scopes) -> None:
    """Give a scoped task such keys, if it takes a lock."""
    for name, method in _methods(task_class.__base__, scopes).items():
        if name not in vars(task_class):
            setattr(task_class, name, method)


def _methods(base: Any, scopes: Scopes) -> dict[str, Callable[..., object]]:
    def apply_async(
        task: Task,
        args: Args | None = None,
        kwargs: Kwargs | None = None,
        *more: object,
        **options: object,
    ) -> object:
        with setting(locks.generation, _generation_of_call(task, scopes, args, kwargs, options)):
            return base.apply_async(task, args, kwargs, *more, **options)

    def generate_lock(
        task: Task, task_name: str, task_args: Args | None = None, task_kwargs: Kwargs | None = None
    ) -> str:
        key = base.generate_lock(task, task_name, task_args, task_kwargs)
        return with_generation(task, key, task_args, task_kwargs)

    def get_key(task: Task, args: Args | None = None, kwargs: Kwargs | None = None) -> str:
        return with_generation(task, base.get_key(task, args, kwargs), args, kwargs)

    def with_generation(task: Task, key: str, args: Args | None, kwargs: Kwargs | None) -> str:
        generation = locks.generation.get()
        if generation is None and not task.request.called_directly:
            generation = locks.generation_of(task.request)
        if generation is None:  # Somebody frees a lock by hand.
            generation = _generation_of_call(task, scopes, args, kwargs, {})
        return f"{key}@{generation}" if generation else key

    if hasattr(base, "singleton_backend"):
        return {"apply_async": apply_async, "generate_lock": generate_lock}
    if hasattr(base, "once_backend"):
        return {"apply_async": apply_async, "get_key": get_key}
    return {}


def _generation_of_call(
    task: Task, rules: Scopes, args: Args | None, kwargs: Kwargs | None, options: Kwargs
) -> int:
    """The latest cutoff of its scopes, unless the call is itself revoked already."""
    in_atomic = any(opened.in_atomic_block for opened in transactions.open_connections())
    parent, relation = lineage.trace(task.name, options, in_atomic)
    if parent and options.get("retries"):
        return parent.header.lock_generation or 0  # It goes on under the lock of its first try.
    scopes = lineage.scopes_of_call(rules, args, kwargs, parent, relation) or []
    header = Header(scopes=scopes)
    if parent:
        lineage.inherit_stamps(header, parent, relation, may_gain_scopes=False)
    try:
        cutoffs = revoking.cutoffs_as_seen_here(conf.namespace(task.app), scopes)
    except (Error, *BANS_ON_QUERIES) as error:
        raise_if_interrupt(error)
        return 0  # With the database down, or banned by a test runner, the task is still sent.
    for scope, cutoff in cutoffs.items():
        if (stamp := header.stamp_for(scope)) is not None and cutoff.covers(stamp):
            return 0
    return max((cutoff.instant for cutoff in cutoffs.values()), default=0)
