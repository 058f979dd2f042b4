"""With `task_always_eager` there is no message to defer, so the call itself waits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn, cast

from celery import canvas as celery_canvas
from celery import states
from celery.result import EagerResult, denied_join_result
from kombu.utils.uuid import uuid

from celery_safeguards import canvas
from celery_safeguards.claim import cause_of_skip
from celery_safeguards.compat.celery import Chain, Chord
from celery_safeguards.compat.patches import Method
from celery_safeguards.contrib import locks
from celery_safeguards.db import transactions
from celery_safeguards.db.hooks import Call
from celery_safeguards.message import Header
from celery_safeguards.producer import plans, results
from celery_safeguards.utils.calls import call_each, setting
from celery_safeguards.utils.protocols import Args, Kwargs, Options, Result, Task, Workflow
from celery_safeguards.utils.timestamps import END_OF_TIME


class _AwaitedResult(EagerResult):  # type: ignore[misc]
    """Turns into the real result once the task has run."""

    def ready(self) -> bool:
        return False

    def get(self, timeout: float | None = None, *args: object, **kwargs: object) -> NoReturn:
        raise results.deadlock(self.id, timeout)

    wait = get


def _awaited(signature: Any, task_id: str | None) -> Result:
    """Fix the ids of a cloned workflow, and make what stands for its result."""
    task_id = task_id or signature.id
    if isinstance(signature, Chain) and signature.tasks:
        return _awaited(signature.tasks[-1], task_id)
    if isinstance(signature, Chord) and signature.body:
        return _awaited(signature.body, task_id)
    # Not `freeze`, whose results subscribe to a backend that eager mode does without.
    task_id = signature.options["task_id"] = task_id or uuid()
    if not isinstance(signature, celery_canvas.group):
        return _AwaitedResult(task_id, None, states.PENDING)
    signature.tasks = [
        celery_canvas.maybe_signature(member, clone=True) for member in signature.tasks
    ]
    members = [_awaited(each, None) for each in signature.tasks]
    return cast(Result, signature.app.GroupResult(task_id, members))


def _become(awaited: Result, result: Result) -> None:
    for pair in zip(_members(awaited), _members(result), strict=False):
        _become(*pair)
    awaited.__class__, awaited.__dict__ = type(result), vars(result)


def _end(awaited: Result, error: Exception, state: str) -> None:
    for member in _members(awaited):
        _end(member, error, state)
    if isinstance(awaited, _AwaitedResult):
        _become(awaited, EagerResult(awaited.id, error, state))


def _members(result: Result) -> Sequence[Result]:
    return getattr(result, "results", ())


class _EagerCall(Call):
    def __init__(
        self,
        result: Result,
        header: Header,
        run: Callable[[], Result],
        release: Callable[[], None] | None,
    ) -> None:
        super().__init__(result.id, header)
        self._result, self._run, self._release = result, run, release

    def drop(self) -> None:
        _end(self._result, results.rolled_back(), states.REVOKED)
        if self._release:
            self._release()

    def run(self) -> None:
        try:
            _become(self._result, self._run())
        except Exception as error:
            _end(self._result, error, states.FAILURE)
            raise

    @classmethod
    def after_commit(cls, alias: str, hooks: Sequence["_EagerCall"]) -> None:
        call_each([call.run for call in hooks])


def apply_task(
    stock: Method, task: Task, args: Args | None, kwargs: Kwargs | None, options: Options
) -> object:
    """`stock` is `Task.apply`. Celery has checked the arguments, and made a copy of them."""
    plan = plans.plan(task.app, task, task.name, args, kwargs, options)
    if plan is None or plan.policy is None:
        return stock(task, args, kwargs, **options)
    plan.header.once = None

    def run() -> Result:
        if plan.needs_stamp:
            plan.header.stamp = plans.read_stamp()
        if plan.header.stamp != END_OF_TIME:  # Or there is no database, as in a SimpleTestCase.
            plan.header.add_to(options)
        # `immediately()` is to escape the caller's transaction, and not the body's own.
        is_immediate = plans.is_immediate.get() and bool(transactions.open_connections())
        with denied_join_result(), setting(plans.is_immediate, is_immediate):
            return _revoked_if_skipped(stock(task, args, kwargs, **options))

    if not plan.awaited:
        return run()
    result = _AwaitedResult(options["task_id"], None, states.PENDING)
    release = locks.releaser(task, result.id, args, kwargs)
    transactions.wait(_EagerCall(result, plan.header, run, release), plan.awaited)
    return result


def _revoked_if_skipped(result: EagerResult) -> Result:
    if cause := cause_of_skip(result.result):
        result = EagerResult(result.id, cause, states.REVOKED)
    return cast(Result, result)


def apply_workflow(stock: Method, workflow: Workflow, args: Args, options: Options) -> object:
    opened = transactions.open_connections()
    if (
        not opened
        or transactions.under_test_case(opened)
        or plans.is_immediate.get()
        or not plans.any_waits(workflow.app, list(canvas.steps_in(workflow)))
    ):
        return stock(workflow, *args, **options)
    workflow = workflow.clone()
    result = _awaited(workflow, options.get("task_id"))
    run = partial(stock, workflow, *args, **options)
    transactions.wait(_EagerCall(result, Header(), run, None), opened)
    return result
