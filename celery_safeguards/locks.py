"""The locks of celery-singleton and celery-once. Left behind, one swallows the next call."""

from collections.abc import Callable
from functools import partial
from typing import Any


def releaser(task: Any, task_id: str, args: Any, kwargs: Any) -> Callable[[], None] | None:
    """What frees the lock that this call took, if its task takes one."""
    if hasattr(type(task), "singleton_backend"):
        lock = task.generate_lock(task.name, args, kwargs)
        return partial(_release_singleton, task, lock, task_id)
    if hasattr(type(task), "once_backend"):
        return partial(task.once_backend.clear_lock, task.get_key(args, kwargs))
    return None


def _release_singleton(task: Any, lock: str, task_id: str) -> None:
    if task.get_existing_task_id(lock) == task_id:
        task.unlock(lock)
