"""What the producer's patches do. `compat.patches` says why each is needed."""

import logging
from contextvars import ContextVar
from functools import cache

from celery.signals import beat_init
from django.core.signals import setting_changed
from django.db import DEFAULT_DB_ALIAS
from django.dispatch import receiver

from celery_safeguards import conf, lineage
from celery_safeguards.compat import patches
from celery_safeguards.compat.patches import Method
from celery_safeguards.compat.recorder import Recorder
from celery_safeguards.db import callers, transactions
from celery_safeguards.policy import waits_for_commit
from celery_safeguards.producer import (
    atomic_blocks,
    beat,
    call_sites,
    capture,
    eager,
    findings,
    plans,
    results,
)
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import App, Args, Kwargs, Task, Workflow

#: The task that is inside `apply_async`, until its call reaches `send_task` or `apply`.
_being_called: ContextVar[Task | None] = ContextVar("being_called", default=None)


@cache
def install() -> None:
    """What every project needs."""
    patches.SEND_TASK.install(_send_task)
    patches.REPLACE.install(_replace)
    patches.ASYNC_TO_SYNC.install(_enter_async)
    beat_init.connect(beat.on_start)


def install_for_waiting() -> None:
    """What a project needs once any of its tasks can wait for a commit."""
    patches.APPLY_ASYNC.install(_apply_async)
    patches.APPLY.install(_apply)
    patches.WORKFLOWS.install(_apply_workflow)
    patches.ON_COMMIT.install(_on_commit)


@receiver(setting_changed)
def install_if_all_tasks(setting: str = conf.SETTING, **_: object) -> None:
    if setting == conf.SETTING and (mode := conf.parse()[0].all_tasks):
        install_for_waiting()
        if mode == "warn":
            atomic_blocks.install()
            findings.summarize_at_exit()


def _send_task(
    stock: Method,
    app: App,
    /,
    name: str,
    args: Args | None = None,
    kwargs: Kwargs | None = None,
    *more: object,
    **options: object,
) -> object:
    if _being_called.get():
        _being_called.set(None)
    options.update(patches.by_name(stock, 4, more))
    if isinstance(options.get("producer"), Recorder):  # A call of our own, with its header.
        return stock(app, name, args, kwargs, **options)
    noted = call_sites.note(app, name, args, options)
    return noted(capture.send_task(stock, app, name, args, kwargs, options))


def _apply_async(stock: Method, task: Task, /, *args: object, **options: object) -> object:
    token = _being_called.set(task)
    try:
        result = stock(task, *args, **options)
        if _being_called.get() is task and _would_wait(task):
            template = "A %s task did not wait for the commit: its app has its own send_task."
            log.once(logging.ERROR, (task.name, "escaped"), template, task.name)
        return result
    finally:
        _being_called.reset(token)


def _apply(
    stock: Method,
    task: Task,
    /,
    args: Args | None = None,
    kwargs: Kwargs | None = None,
    *more: object,
    **options: object,
) -> object:
    is_call = _being_called.get() is task or eager.is_errback(options)
    if not (is_call or eager.is_member()) or not task.app.conf.task_always_eager:
        return stock(task, args, kwargs, *more, **options)
    _being_called.set(None)  # An `apply()` in the task's body is not this call.
    options.update(patches.by_name(stock, 3, more))
    if eager.is_member():
        return eager.apply_member(stock, task, args, kwargs, options)
    noted = call_sites.note(task.app, task.name, args, options)
    return noted(eager.apply_task(stock, task, args, kwargs, options))


def _apply_workflow(
    stock: Method, workflow: Workflow, /, *args: object, **options: object
) -> object:
    if workflow.app.conf.task_always_eager:
        patches.EAGER_PARTS.install(eager.apply_part)
        noted = call_sites.note_eager_workflow(workflow)
        return noted(eager.apply_workflow(stock, workflow, args, options))
    parent_id = options.get("parent_id") or lineage.workflows_parent.get()
    with setting(lineage.workflows_parent, parent_id):
        result = stock(workflow, *args, **options)
    results.end_with_rollback(result)
    return result


def _replace(stock: Method, task: Task, /, *args: object, **kwargs: object) -> object:
    with setting(lineage.replacing, task.request.id):
        return stock(task, *args, **kwargs)


def _on_commit(stock: Method, task: Task, /, *args: object, **kwargs: object) -> None:
    if _would_wait(task):
        getattr(task, stock.__name__.removesuffix("_on_commit"))(*args, **kwargs)
    else:
        stock(task, *args, **kwargs)
        call_sites.note_on_commit_method(task, stock.__name__)


def _would_wait(task: Task) -> bool:
    """Whether a call of this task, made now, waits for the default database's commit."""
    if not waits_for_commit(task) or plans.is_immediate.get():
        return False
    opened = transactions.open_connections()
    is_atomic = any(c.alias == DEFAULT_DB_ALIAS and c.in_atomic_block for c in opened)
    return is_atomic and not transactions.under_test_case(opened)


def _enter_async(stock: Method, /, *args: object, **kwargs: object) -> object:
    with callers.lending_transactions():
        return stock(*args, **kwargs)
