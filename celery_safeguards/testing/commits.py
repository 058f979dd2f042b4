"""Commits inside a `TestCase`'s transaction, which must itself never commit.

Django is shown a connection in autocommit mode, whose BEGIN, COMMIT and ROLLBACK are a savepoint's.
So `atomic`, `on_commit` and the safeguards all run the code that they run in production.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from django.db import connections
from django.db.transaction import TransactionManagementError

from celery_safeguards.compat.django import Connection, is_in_test_case
from celery_safeguards.compat.testing import hiding_test_case, is_innermost_block_a_tests
from celery_safeguards.db import sql, transactions


@contextmanager
def real_looking_commits() -> Iterator[None]:
    with ExitStack() as stack:
        for connection in connections.all(initialized_only=True):
            if not is_in_test_case(connection):
                continue
            if not is_innermost_block_a_tests(connection):
                raise TransactionManagementError(
                    "capture_tasks() was entered inside an atomic block, and could not tell its "
                    "commit. Put it around the block."
                )
            connection.validate_no_broken_transaction()
            stack.enter_context(_SavepointAsTransaction(connection).installed())
        yield


def refuse_later_test_transaction() -> None:
    if transactions.under_test_case():
        raise TransactionManagementError(
            "The test's transaction began after capture_tasks(), which cannot tell commits inside "
            "it. Enter capture_tasks() later: in the test, or in a fixture that depends on `db`."
        )


class _SavepointAsTransaction:
    NAME = "safeguards_testing"

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._is_open = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        connection = self._connection
        hooks = self._begin, self._set_autocommit, self._commit, self._rollback
        with hiding_test_case(connection, *hooks), connection.execute_wrapper(self._run_alone):
            try:
                yield
            finally:
                if self._is_open:  # Autocommit was left off, and nothing committed.
                    self._connection.rollback()

    def _run_alone(self, execute: Callable[..., object], *statement: object) -> object:
        """In autocommit mode a failed query spoils no other, as it would in the test's."""
        if self._is_open or self._connection.vendor != "postgresql":
            return execute(*statement)
        with sql.savepoint(self._connection):
            return execute(*statement)

    def _set_autocommit(self, autocommit: bool) -> None:
        if autocommit:
            self._release()
        else:
            self._begin()

    def _commit(self) -> None:
        if self._is_open:
            self._release()
            self._begin()

    def _rollback(self) -> None:
        if self._is_open:
            self._execute("ROLLBACK TO SAVEPOINT")

    def _begin(self) -> None:
        if not self._is_open:
            self._execute("SAVEPOINT")
            self._is_open = True

    def _release(self) -> None:
        if self._is_open:
            self._execute("RELEASE SAVEPOINT")
            self._is_open = False

    def _execute(self, command: str) -> None:
        sql.execute(self._connection, f"{command} {self.NAME}")
