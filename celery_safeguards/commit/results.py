"""Waiting for a task that waits for the caller's own commit would never end."""

from collections.abc import Iterator
from typing import Any

from celery_safeguards.commit import transactions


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
        for task_id in _ids_behind(result):
            if transaction.holds(task_id):
                raise deadlock(task_id)


def _ids_behind(result: Any) -> Iterator[str]:
    seen, unread = set(), [result]
    while unread:
        current = unread.pop()
        if current is not None and id(current) not in seen:
            seen.add(id(current))
            yield getattr(current, "id", "")
            unread += [getattr(current, "parent", None), *(getattr(current, "results", None) or ())]
