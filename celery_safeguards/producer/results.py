"""Results whose tasks have not been sent, or never will be: waiting for those would not end."""

from collections.abc import Iterator

import celery.exceptions
from celery.exceptions import TaskRevokedError
from celery.result import AsyncResult

from celery_safeguards.compat import patches
from celery_safeguards.compat.celery import current_worker_task, mark_revoked
from celery_safeguards.compat.patches import Method
from celery_safeguards.db import transactions
from celery_safeguards.db.hooks import CommitHook
from celery_safeguards.utils.protocols import Result


class WaitTimeout(celery.exceptions.TimeoutError, RuntimeError):  # type: ignore[misc]
    """Callers that give a time-out catch Celery's error for it."""


def rolled_back() -> Exception:
    error: Exception = TaskRevokedError("its transaction rolled back")
    return error


def remove_from_children(result: Result | None) -> None:
    """Take a result out of the running task's `children`, where `collect()` would wait for it."""
    children = task.request.children if (task := current_worker_task()) else []
    for position in reversed(range(len(children))):  # A rollback drops the last call first.
        if children[position] is result:
            del children[position]
            break


def mark_rolled_back(result: Result) -> None:
    mark_revoked(result, rolled_back())


def deadlock(task_id: str, timeout: object) -> RuntimeError:
    return (WaitTimeout if timeout else RuntimeError)(
        f"Task {task_id} is not sent until this transaction commits, so waiting for it here would "
        "never end. Wait after the commit, or send it inside "
        "`with celery_safeguards.immediately():`."
    )


def guard_waits() -> None:
    patches.WAIT.install(_unless_it_awaits_our_commit)


def _unless_it_awaits_our_commit(
    stock: Method, result: Result, /, *args: object, **options: object
) -> object:
    for transaction in () if getattr(result, "ignored", False) else transactions.watched():
        for task_id in (getattr(node, "id", "") for node in nodes(result)):
            if transaction.holds(task_id):
                raise deadlock(task_id, args[0] if args else options.get("timeout"))
    return stock(result, *args, **options)


class _Workflow(CommitHook):
    """Celery makes a workflow's results itself, apart from the calls of its first tasks."""

    def __init__(self, results: list[Result], whole: Result | None = None) -> None:
        self._results, self._whole = results, whole

    def drop(self) -> None:
        remove_from_children(self._whole)
        for result in self._results:
            mark_rolled_back(result)


def end_with_rollback(result: Result) -> None:
    """Make a rollback end the results of the workflow that has just been called."""
    for transaction in transactions.watched():
        tasks = [node for node in nodes(result) if isinstance(node, AsyncResult)]
        first = [task for task in tasks if task.parent is None]
        held = [task for task in first if transaction.holds(task.id)]
        if held:  # In a group, undecorated tasks have gone, and may yet set off their own steps.
            transaction.add(_Workflow(tasks, result) if held == first else _Workflow(held))


def nodes(result: Result) -> Iterator[Result]:
    """A result, and those of the other tasks of its workflow."""
    seen = set()
    unread: list[Result | None] = [result]
    while unread:
        current = unread.pop()
        if current is not None and id(current) not in seen:
            seen.add(id(current))
            yield current
            unread += [getattr(current, "parent", None), *(getattr(current, "results", None) or ())]
