"""Results whose tasks have not been sent, or never will be: waiting for those would not end."""

from collections.abc import Iterator
from typing import Any

from celery import states
from celery.exceptions import TaskRevokedError
from celery.result import AsyncResult

from celery_safeguards import running
from celery_safeguards.db import transactions
from celery_safeguards.db.hooks import CommitHook


def rolled_back() -> Exception:
    return TaskRevokedError("its transaction rolled back")  # type: ignore[no-any-return]


def leave_trail(result: Any) -> None:
    """Take a result out of the running task's `children`, where `collect()` would wait for it."""
    children = task.request.children if (task := running.task()) else []
    for position in reversed(range(len(children))):  # A rollback drops the last call first.
        if children[position] is result:
            del children[position]
            break


def mark_rolled_back(result: Any) -> None:
    # On the object alone: the backend may be down, and the id may be used again.
    result._cache = {
        "task_id": result.id,
        "status": states.REVOKED,
        "result": rolled_back(),
        "traceback": None,
        "children": [],
    }


def deadlock(task_id: str) -> RuntimeError:
    return RuntimeError(
        f"Task {task_id} is not sent until this transaction commits, so waiting for it here would "
        "never end. Wait after the commit, or send it inside "
        "`with celery_safeguards.immediately():`."
    )


def refuse_to_wait_for_own_commit(result: Any) -> None:
    if getattr(result, "ignored", False):
        return
    for transaction in transactions.watched():
        for task_id in (getattr(node, "id", "") for node in _nodes(result)):
            if transaction.holds(task_id):
                raise deadlock(task_id)


class _Workflow(CommitHook):
    """Celery makes a workflow's results itself, apart from the calls of its first tasks."""

    def __init__(self, results: list[Any], whole: Any = None) -> None:
        self._results, self._whole = results, whole

    def drop(self) -> None:
        leave_trail(self._whole)
        for result in self._results:
            mark_rolled_back(result)


def end_with_rollback(result: Any) -> None:
    """Make a rollback end the results of the workflow that has just been called."""
    for transaction in transactions.watched():
        tasks = [node for node in _nodes(result) if isinstance(node, AsyncResult)]
        first = [task for task in tasks if task.parent is None]
        held = [task for task in first if transaction.holds(task.id)]
        if held:  # In a group, undecorated tasks have gone, and may yet set off their own steps.
            transaction.add(_Workflow(tasks, result) if held == first else _Workflow(held))


def _nodes(result: Any) -> Iterator[Any]:
    seen, unread = set(), [result]
    while unread:
        current = unread.pop()
        if current is not None and id(current) not in seen:
            seen.add(id(current))
            yield current
            unread += [getattr(current, "parent", None), *(getattr(current, "results", None) or ())]
