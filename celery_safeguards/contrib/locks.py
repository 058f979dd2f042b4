"""The locks of celery-singleton and celery-once. Left behind, one swallows the next call."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery_safeguards import lineage
from celery_safeguards.message import Header
from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import Args, Kwargs, Request

#: The cutoff in the key of the lock that is being taken or freed. 0: it has none.
generation: ContextVar[int | None] = ContextVar("lock_generation", default=None)


def releaser(
    task: Any, task_id: str, args: Args | None, kwargs: Kwargs | None
) -> Callable[[], None] | None:
    """What frees the lock that the call now being made took, if its task takes one."""
    if hasattr(type(task), "singleton_backend"):
        lock = task.generate_lock(task.name, args, kwargs)
        return partial(_release_singleton, task, lock, task_id)
    if hasattr(type(task), "once_backend"):
        return partial(task.once_backend.clear_lock, task.get_key(args, kwargs))
    return None


def release(task: Any, request: Request, has_begun: bool = False) -> None:
    """Free the lock of a message that will not run, or not to its end."""
    if request.args is None:
        return
    if has_begun and hasattr(type(task), "once_backend") and task.unlock_before_run():
        return  # It is free, or another call's.
    try:
        with setting(generation, generation_of(request)):
            free = releaser(task, request.id, request.args, request.kwargs)
    except TypeError:
        return  # Arguments that do not fit the task cannot name its lock.
    if free:
        free()


def keep_through_retries(task_class: Any) -> None:
    """celery-singleton drops a retry as a duplicate of its own task, without a word."""
    base = task_class.__base__

    def aquire_lock(task: Any, lock: str, task_id: str) -> bool:
        is_own = task_id == task.request.id and task.get_existing_task_id(lock) == task_id
        return is_own or bool(base.aquire_lock(task, lock, task_id))

    if hasattr(base, "singleton_backend") and "aquire_lock" not in vars(task_class):
        task_class.aquire_lock = aquire_lock


def generation_of(request: Request) -> int:
    return Header.load(lineage.header_of(request)).lock_generation or 0


def _release_singleton(task: Any, lock: str, task_id: str) -> None:
    if task.get_existing_task_id(lock) == task_id:
        task.unlock(lock)
