"""With `task_always_eager` there is no message to defer, so the call itself waits."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from celery import states
from celery.exceptions import TaskRevokedError
from celery.result import EagerResult, denied_join_result
from kombu.utils.uuid import uuid

from celery_safeguards import locks, workflows
from celery_safeguards.commit import plans, results, transactions
from celery_safeguards.commit.waiters import Call
from celery_safeguards.instants import END_OF_TIME
from celery_safeguards.marks import HEADER, Marks
from celery_safeguards.store.connections import Database


class _AwaitedResult(EagerResult):  # type: ignore[misc]
    """Turns into the real result once the task has run."""

    def ready(self) -> bool:
        return False

    def get(self, *args: Any, **kwargs: Any) -> Any:
        raise results.deadlock(self.id)

    wait = get

    def become(self, result: Any) -> None:
        self.__class__, self.__dict__ = type(result), vars(result)


class _EagerCall(Call):
    def __init__(
        self, task_id: str, marks: Marks, run: Callable[[], Any], release: Callable[[], None] | None
    ) -> None:
        super().__init__(task_id, marks)
        self._run, self._release = run, release
        self.result = _AwaitedResult(task_id, None, states.PENDING)

    def drop(self) -> None:
        self.result.become(EagerResult(self.task_id, results.rolled_back(), states.REVOKED))
        if self._release:
            self._release()

    def run(self) -> None:
        self.result.become(self._run())

    @classmethod
    def after_commit(cls, database: Database, waiters: Sequence["_EagerCall"]) -> None:
        with ExitStack() as calls:  # One that raises does not stop the next.
            for call in reversed(waiters):
                calls.callback(call.run)


def apply_task(
    stock: Callable[..., Any], task: Any, args: Any, kwargs: Any, options: dict[str, Any]
) -> Any:
    """`stock` is `Task.apply`. Celery has checked the arguments, and made a copy of them."""
    plan = plans.plan(task.app, task, task.name, args, kwargs, options)
    if plan is None or plan.policy is None:
        return stock(task, args, kwargs, **options)
    plan.marks.once = None

    def run() -> Any:
        if plan.needs_stamp:
            plan.marks.stamp = plans.read_stamp()
        if plan.marks.stamp != END_OF_TIME:  # Or there is no database, as in a SimpleTestCase.
            options["headers"] = {**(options.get("headers") or {}), HEADER: plan.marks.dump()}
        with denied_join_result():
            return _revoked_if_skipped(stock(task, args, kwargs, **options))

    if not plan.awaited:
        return run()
    task_id = options["task_id"]
    call = _EagerCall(task_id, plan.marks, run, locks.releaser(task, task_id, args, kwargs))
    transactions.wait(call, plan.awaited)
    return call.result


def _revoked_if_skipped(result: Any) -> Any:
    """The cutoff check raises `Ignore`, with the cause inside."""
    for cause in getattr(result.result, "args", ()) if result.state == states.IGNORED else ():
        if isinstance(cause, TaskRevokedError):
            return EagerResult(result.id, cause, states.REVOKED)
    return result


def apply_workflow(stock: Callable[..., Any], workflow: Any, *args: Any, **options: Any) -> Any:
    opened = transactions.open_connections()
    if (
        not opened
        or transactions.under_test_case(opened)
        or plans.is_immediate.get()
        or not plans.policy_for_undecorated(workflow.app, list(workflows.steps_in(workflow)))
    ):
        return stock(workflow, *args, **options)
    call = _EagerCall(uuid(), Marks(), partial(stock, workflow.clone(), *args, **options), None)
    transactions.wait(call, opened)
    return call.result
