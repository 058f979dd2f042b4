"""With `ALL_TASKS`: which calls a project should hear about."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import TypeAlias

from django.db.transaction import get_connection

from celery_safeguards import canvas, conf, lineage
from celery_safeguards.compat import django as compat
from celery_safeguards.compat.celery import TRACER
from celery_safeguards.db import transactions
from celery_safeguards.lineage import Relation
from celery_safeguards.policy import find_task, policy_of
from celery_safeguards.producer import atomic_blocks, callbacks, findings, frames, plans
from celery_safeguards.producer.findings import Kind
from celery_safeguards.utils.protocols import App, Args, Options, Task, Workflow

_ResultNote: TypeAlias = Callable[[object], object]

_LANDMARKS = frozenset({*compat.CALLBACK_RUNNERS, TRACER})


def _as_it_is(result: object) -> object:
    return result


def note(app: App, name: str, args: Args | None, options: Options) -> _ResultNote:
    """Report this call if need be. Its result is to pass through what this returns."""
    if not (mode := conf.settings().all_tasks):
        return _as_it_is
    runner = _callback_runner(app)
    if (runner is None and mode is True) or plans.is_immediate.get():
        return _as_it_is
    with findings.guarded():
        task = options.get("task_type") or find_task(app, name)
        if runner:
            is_test = frames.module_of(runner).startswith("django.test")
            block = None if is_test else frames.block_at(runner)
            callbacks.report(compat.callback_run_by(runner), task, name, block)
        if policy_of(task) is None and mode == "warn":
            return _note_transaction(app, name, args, options)
    return _as_it_is


def note_eager_workflow(workflow: Workflow) -> _ResultNote:
    """Its steps are applied with no call of their own, so the first stands for all."""
    steps = list(canvas.steps_in(workflow)) if conf.settings().all_tasks else []
    return note(workflow.app, steps[0]["task"], (), {"chain": steps}) if steps else _as_it_is


def note_on_commit_method(task: Task, method: str) -> None:
    """Celery's own `delay_on_commit`, or its like, has just been called."""
    if (mode := conf.settings().all_tasks) and get_connection().in_atomic_block:
        callbacks.excuse_last()
        is_due = mode == "warn" and policy_of(task) is None and not plans.is_immediate.get()
        if is_due and atomic_blocks.open_on(transactions.open_connections()):
            findings.add(Kind.ON_COMMIT_METHOD, f"{_sender(task.name)} with {method}")


def _callback_runner(app: App) -> FrameType | None:
    """The frame that runs the `on_commit` callback that we are in. Every call pays for this loop.

    Django's own flag will not do: any `atomic` block in a callback clears it.
    """
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name in _LANDMARKS:
            if compat.callback_run_by(frame) is not None:
                return frame
            if frame.f_code.co_name == TRACER and app.conf.task_always_eager:
                return None  # In production, this task's body runs in a worker.
        frame = frame.f_back
    return None


def _note_transaction(app: App, name: str, args: Args | None, options: Options) -> _ResultNote:
    opened = transactions.open_connections()
    blocks = atomic_blocks.open_on(opened)
    is_manual = bool(opened) and not blocks and not transactions.under_test_case(opened)
    if app.conf.task_always_eager:  # A worker would not be in the blocks of the task's caller.
        blocks = [each for each in blocks if each.request is atomic_blocks.current_request()]
    if (
        not (blocks or is_manual)
        or lineage.trace(name, options, bool(blocks))[1] is not Relation.CHILD
        or plans.any_waits(app, canvas.following_call(name, args, options))
    ):
        return _as_it_is
    where = f"the atomic block at {blocks[0].place}" if blocks else "a transaction"
    site = f"{_sender(name)} inside {where}"
    findings.add(Kind.IN_TRANSACTION, site)
    for block in blocks:
        block.sites.add(site)

    def note_result(result: object) -> object:
        if blocks and (task_id := getattr(result, "id", None)):
            blocks[0].sites_by_task_id[task_id] = site
        return result

    return note_result


def _sender(name: str) -> str:
    caller, helper = frames.caller(name)
    return f"{caller} sends task {name}" + (f" through {helper}" if helper else "")
