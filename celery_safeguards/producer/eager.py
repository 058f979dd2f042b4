"""With `task_always_eager` there is no message to defer, so the call itself waits."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, TypeAlias, cast

from celery import states
from celery.exceptions import TaskRevokedError
from celery.result import EagerResult, allow_join_result, denied_join_result

from celery_safeguards import canvas, lineage
from celery_safeguards.claim import Paused, cause_of_skip
from celery_safeguards.compat.celery import Chord, current_task
from celery_safeguards.compat.patches import Method
from celery_safeguards.contrib import locks
from celery_safeguards.db import transactions
from celery_safeguards.db.hooks import Call
from celery_safeguards.message import Header
from celery_safeguards.producer import plans, results
from celery_safeguards.producer.eager_results import (
    Awaited,
    StillPaused,
    Suspended,
    become,
    end,
    stand_in,
)
from celery_safeguards.producer.plans import Plan
from celery_safeguards.utils.calls import call_each, setting
from celery_safeguards.utils.protocols import Args, Kwargs, Options, Result, Task, Workflow
from celery_safeguards.utils.timestamps import END_OF_TIME

#: Where a part is in its workflow: its place in each chain or chord around it.
Path: TypeAlias = tuple[int, ...]


class _EagerCall(Call):
    def __init__(
        self,
        result: Result,
        plan: Plan,
        run: Callable[[], object],
        release: Callable[[], None] | None = None,
    ) -> None:
        """`run` turns `result` into the real one."""
        super().__init__(result.id, plan.header)
        self.later_scopes = plan.later_scopes
        self._result, self._run, self._release = result, run, release

    def drop(self) -> None:
        end(self._result, results.rolled_back(), states.REVOKED)
        if self._release:
            self._release()

    def run(self) -> None:
        _or_fail(self._result, self._run)

    @classmethod
    def after_commit(cls, alias: str, hooks: Sequence["_EagerCall"]) -> None:
        call_each([call.run for call in hooks])


def _or_fail(result: Result, run: Callable[[], object]) -> None:
    try:
        run()
    except Exception as error:
        end(result, error, states.FAILURE)
        raise


def apply_task(
    stock: Method, task: Task, args: Args | None, kwargs: Kwargs | None, options: Options
) -> object:
    """`stock` is `Task.apply`. Celery has checked the arguments, and made a copy of them."""
    plan = plans.plan(task.app, task, task.name, args, kwargs, options)
    if plan is None or not (plan.policy or plan.needs_stamp or plan.header.stamp):
        return stock(task, args, kwargs, **options)
    plan.header.once = None
    result = Awaited(options.get("task_id", ""))

    def apply() -> Result:
        # `immediately()` is to escape the caller's transaction, and not the body's own.
        is_immediate = plans.is_immediate.get() and bool(transactions.open_connections())
        with denied_join_result(), setting(plans.is_immediate, is_immediate):
            return cast(Result, stock(task, args, kwargs, **options))

    def run() -> Result:
        _stamp(plan)
        _add_header(plan.header, options)
        return _settle(result, apply)

    if not plan.awaited:
        return run()
    release = locks.releaser(task, result.id, args, kwargs)
    transactions.wait(_EagerCall(result, plan, run, release), plan.awaited)
    return result


def _stamp(plan: Plan) -> None:
    if plan.needs_stamp:
        plan.header.stamp = plans.read_stamp()


def _add_header(header: Header, options: Options) -> None:
    if header.stamp != END_OF_TIME:  # Or there is no database, as in a SimpleTestCase.
        header.add_to(options)


def _settle(
    result: Result, apply: Callable[[], Any], after_resume: Callable[[], object] = lambda: None
) -> Result:
    """Apply a task, and turn `result` into its own: now, or once it has been resumed."""
    applied = apply()
    if isinstance(paused := applied.result, Paused):

        def on_resume(again: Callable[[], Any]) -> None:
            try:
                _or_fail(result, partial(_settle, result, again, after_resume))
            finally:
                after_resume()

        paused.on_resume = on_resume
        applied = Suspended(applied.id)
    elif cause := cause_of_skip(applied.result):
        applied = EagerResult(applied.id, cause, states.REVOKED)
    become(result, applied)
    return result


@dataclass
class _Run:
    """One call of a workflow. After a resume it is applied anew, with the results that it has."""

    plan: Plan
    apply: Callable[[], Result]
    result: Result
    members: dict[Path, EagerResult] = field(default_factory=dict)
    #: The `id` of each skipped member's error. A body may raise one of that type too.
    skips: set[int] = field(default_factory=set)
    #: How often it is still to be applied. It never returns to 0 once that has raised.
    turns: int = 1

    def start(self) -> Result:
        _stamp(self.plan)
        self._go_on()
        return self.result

    def after_resume(self) -> None:
        self.turns += 1
        if self.turns == 1:  # Or one of its own members has resumed the scope.
            with allow_join_result():
                _or_fail(self.result, self._go_on)

    def _go_on(self) -> None:
        while self.turns:
            with setting(_applying, _Part(self, ())):
                become(self.result, self.apply())
            self.turns -= 1


@dataclass
class _Part:
    """A workflow, or a chain or chord in it, while Celery applies its members in turn."""

    run: _Run
    path: Path
    places: Iterator[int] = field(default_factory=count)

    def next_path(self) -> Path:
        return (*self.path, next(self.places))


_applying: ContextVar[_Part | None] = ContextVar("applying", default=None)


def apply_workflow(stock: Method, workflow: Workflow, args: Args, options: Options) -> object:
    """`stock` is its `apply_async`."""
    workflow = _with_body(workflow, args[1] if len(args) > 1 else options.get("kwargs"))
    plan = plans.plan(workflow.app, None, "", None, None, {**options, "chain": [workflow]})
    if plan is None or not any(canvas.steps_in(workflow)):
        return stock(workflow, *args, **options)
    plan.header.routes = None
    if not plan.awaited:
        return _Run(plan, partial(stock, workflow, *args, **options), Awaited("")).start()
    workflow = workflow.clone()
    result = stand_in(workflow, options.get("task_id"))
    run = _Run(plan, partial(stock, workflow, *args, **options), result)
    transactions.wait(_EagerCall(result, plan, run.start), plan.awaited)
    return result


def _with_body(workflow: Workflow, kwargs: Any) -> Workflow:
    """`chord(header)(body)` gives the body as a keyword, which Celery takes out as we do."""
    if not (isinstance(workflow, Chord) and kwargs and kwargs.get("body")):
        return workflow
    whole = workflow.clone()
    whole.body = kwargs.pop("body")
    return cast(Workflow, whole)


def apply_part(stock: Method, part: Any, /, *args: object, **options: object) -> object:
    """The `apply` of a chain or a chord. A member that does not run stops it, and nothing else."""
    if (outer := _applying.get()) is None:
        return stock(part, *args, **options)
    try:
        with setting(_applying, _Part(outer.run, outer.next_path())):
            return stock(part, *args, **options)
    except StillPaused:
        return stand_in(part.clone(), None, Suspended)
    except TaskRevokedError as error:
        if id(error) not in outer.run.skips:
            raise
        end(result := stand_in(part.clone(), None), error, states.REVOKED)
        return result


def is_member() -> bool:
    """Whether it is an eager workflow that applies a task now."""
    return _applying.get() is not None


def apply_member(
    stock: Method, task: Task, args: Args | None, kwargs: Kwargs | None, options: Options
) -> object:
    part = _applying.get()
    assert part is not None
    run, path = part.run, part.next_path()
    if path not in run.members:
        if run.plan.header.stamp or run.plan.header.inherited:  # Or nothing would read it.
            _add_header(run.plan.header, options)
        apply = partial(stock, task, args, kwargs, **options)
        with setting(_applying, None):  # What its body applies is no member.
            run.members[path] = _settle(Awaited(""), apply, run.after_resume)
    result = run.members[path]
    if result.state == states.REVOKED:
        run.skips.add(id(result.result))
    return result


def is_errback(options: Options) -> bool:
    """Celery applies the errbacks of an eager task directly, and names that as their parent."""
    task = current_task()
    return (
        task is not None
        and options.get("parent_id", "") == task.request.id
        and "retries" not in options  # It applies a child's retry in that way too.
        and bool(task.request.is_eager)
        and not lineage.is_inline(task.request)
    )
