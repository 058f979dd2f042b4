"""The locks of celery-singleton and celery-once. Left behind, one swallows the next call."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery_safeguards import lineage
from celery_safeguards.message import Header
from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import Args, Kwargs, Request, Task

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


def release(task: Task | None, request: Request) -> None:
    """Free the lock of a message that will not run."""
    if request.args is None:
        return
    try:
        with setting(generation, generation_of(request)):
            free = releaser(task, request.id, request.args, request.kwargs)
    except TypeError:
        return  # Arguments that do not fit the task cannot name its lock.
    if free:
        free()


def generation_of(request: Request) -> int:
    return Header.load(lineage.header_of(request)).lock_generation or 0


def _release_singleton(task: Any, lock: str, task_id: str) -> None:
    if task.get_existing_task_id(lock) == task_id:
        task.unlock(lock)
