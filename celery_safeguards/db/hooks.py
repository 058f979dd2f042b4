"""What can wait for a commit: the call of a task, or a revocation."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from time import perf_counter
from typing import Any, ClassVar

from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header


class CommitHook:
    """Something that happens if every transaction that it waits for commits.

    The two class methods get all hooks of their class at once, so that they can batch.
    """

    #: Whether it runs ahead of other kinds, whatever the order of the calls.
    goes_first: ClassVar[bool] = False
    commits_awaited = 0
    is_dropped = False
    #: The last of its transactions, from that commit until the hook has run.
    due_after: object = None

    def drop(self) -> None:
        """One of its transactions has rolled back."""

    @classmethod
    def before_commit(cls, connection: Connection, hooks: Sequence[Any]) -> None:
        """Called inside the last of their transactions. An error rolls it back."""

    @classmethod
    def after_commit(cls, alias: str, hooks: Sequence[Any]) -> None:
        """`alias` is the database that committed."""


class Call(CommitHook):
    """A call of a task."""

    #: The scopes, other than its own, for which its stamp will be read.
    later_scopes: Collection[str] = ()

    def __init__(self, task_id: str, header: Header) -> None:
        self.task_id, self.header = task_id, header
        self.made_at = perf_counter()


def by_kind(hooks: Sequence[CommitHook]) -> list[tuple[type[CommitHook], list[CommitHook]]]:
    kinds = defaultdict(list)
    for hook in hooks:
        kinds[type(hook)].append(hook)
    return list(kinds.items())
