"""The locks of celery-singleton and celery-once. Left behind, one swallows the next call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from celery_safeguards import running
from celery_safeguards.message import Header

#: The cutoff in the key of the lock that is being taken or freed. 0: it has none.
era: ContextVar[int | None] = ContextVar("era", default=None)


@contextmanager
def in_era(cutoff: int) -> Iterator[None]:
    token = era.set(cutoff)
    try:
        yield
    finally:
        era.reset(token)


def releaser(task: Any, task_id: str, args: Any, kwargs: Any) -> Callable[[], None] | None:
    """What frees the lock that the call now being made took, if its task takes one."""
    if hasattr(type(task), "singleton_backend"):
        lock = task.generate_lock(task.name, args, kwargs)
        return partial(_release_singleton, task, lock, task_id)
    if hasattr(type(task), "once_backend"):
        return partial(task.once_backend.clear_lock, task.get_key(args, kwargs))
    return None


def release(task: Any, request: Any) -> None:
    """Free the lock of a message that will not run."""
    if request.args is None:
        return
    try:
        with in_era(era_of(request)):
            free = releaser(task, request.id, request.args, request.kwargs)
    except TypeError:
        return  # Arguments that do not fit the task cannot name its lock.
    if free:
        free()


def era_of(request: Any) -> int:
    return Header.load(running.header_of(request)).era or 0


def _release_singleton(task: Any, lock: str, task_id: str) -> None:
    if task.get_existing_task_id(lock) == task_id:
        task.unlock(lock)
