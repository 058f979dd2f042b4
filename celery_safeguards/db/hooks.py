"""What can wait for a commit."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from time import perf_counter
from typing import Any, ClassVar

from celery_safeguards.db.connections import Database
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header


class Waiter:
    """Something that happens if every transaction that it waits for commits."""

    #: Finished ahead of other kinds, whatever the order of the calls.
    goes_first: ClassVar[bool] = False
    commits_awaited = 0
    is_dropped = False
    #: The last of its transactions, from its commit until the waiter is finished.
    due_after: object = None

    def drop(self) -> None:
        """One of its transactions has rolled back."""

    @classmethod
    def before_commit(cls, connection: Connection, waiters: Sequence[Any]) -> None:
        """Called inside the last of their transactions. An error rolls it back."""

    @classmethod
    def after_commit(cls, database: Database, waiters: Sequence[Any]) -> None:
        """`database` is the one that committed."""


class Call(Waiter):
    """A call of a task."""

    later_scopes: Collection[str] = ()

    def __init__(self, task_id: str, header: Header) -> None:
        self.task_id, self.header = task_id, header
        self.made_at = perf_counter()


def by_kind(waiters: Sequence[Waiter]) -> list[tuple[type[Waiter], list[Waiter]]]:
    kinds = defaultdict(list)
    for waiter in waiters:
        kinds[type(waiter)].append(waiter)
    return list(kinds.items())


def finish_kinds(database: Database, *kinds: tuple[type[Waiter], list[Waiter]]) -> None:
    (kind, waiters), *later = kinds
    try:
        kind.after_commit(database, waiters)
    finally:  # An error in one kind does not stop the next.
        if later:
            finish_kinds(database, *later)
