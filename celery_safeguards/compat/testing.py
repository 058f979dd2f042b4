"""The patches of `capture_tasks`. Each lasts for one `with` block, and only tests import them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any
from unittest import TestCase
from unittest.mock import patch

import celery
import kombu
from celery.app import trace
from celery.app.amqp import AMQP
from celery.app.utils import Settings
from kombu.pools import ProducerPool

from celery_safeguards.compat.django import HIDES_TEST_CASE, Connection
from celery_safeguards.utils.protocols import App, Task


@contextmanager
def replacing_servers(
    transport_of: Callable[[App], type], backend_of: Callable[[App], object]
) -> Iterator[None]:
    """For every app, whatever its settings say and whatever it has connected to already."""
    pool_of = cache(lambda app: app.connection_for_write().Pool())
    producers_of = cache(lambda app: ProducerPool(pool_of(app)))
    never = property(lambda _: False)  # It wins over an attribute of one app's settings.
    with (
        patch.multiple(
            celery.Celery,
            _connection=lambda app, *_, **__: kombu.Connection(transport=transport_of(app)),
            pool=property(pool_of),
            backend=property(backend_of),
        ),
        patch.object(AMQP, "producer_pool", property(lambda amqp: producers_of(amqp.app))),
        patch.object(Settings, "task_always_eager", never, create=True),
    ):
        yield


@contextmanager
def tracing(task: Task, tracer: Callable[..., object]) -> Iterator[None]:
    """Make a `Request` run the task through `tracer`, with `self.request` set as in a worker."""
    base = celery.Task
    is_protected = getattr(base, "_stackprotected", False)
    with (
        patch.multiple(base, create=True, __call__=base.__call__, _stackprotected=is_protected),
        patch.object(task, "__trace__", tracer),
    ):
        trace._install_stack_protection()
        yield


def is_innermost_block_a_tests(connection: Connection) -> bool:
    blocks: list[Any] = connection.atomic_blocks
    return bool(blocks[-1]._from_testcase)


def hiding_test_case(
    connection: Connection,
    begin: Callable[[], None],
    set_autocommit: Callable[[bool], None],
    commit: Callable[[], None],
    rollback: Callable[[], None],
) -> AbstractContextManager[object]:
    """Show Django a connection in autocommit mode, whose transactions are these functions."""
    marker: dict[str, Any] = {HIDES_TEST_CASE: True}
    patcher: AbstractContextManager[object] = patch.multiple(
        connection,
        create=True,
        autocommit=True,
        in_atomic_block=False,
        commit_on_exit=True,
        atomic_blocks=[],
        savepoint_ids=[],
        run_on_commit=[],
        _start_transaction_under_autocommit=begin,
        _set_autocommit=set_autocommit,
        _commit=commit,
        _rollback=rollback,
        close=lambda: None,  # Closing would end the test's transaction.
        **marker,
    )
    return patcher


class EarlySetUp(TestCase):
    """A hook before `setUp`, which a subclass may override without calling it."""

    def before_set_up(self, cleanup: ExitStack) -> None: ...

    def _callSetUp(self) -> None:
        with ExitStack() as cleanup:
            self.before_set_up(cleanup)
            self.addCleanup(cleanup.pop_all().close)
        super()._callSetUp()  # type: ignore[misc]
