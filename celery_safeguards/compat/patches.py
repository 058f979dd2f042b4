"""Every method of Celery's that we wrap for the whole process.

On the classes, so that it needs no set-up, leaves a user's `task_cls` and `amqp_cls` alone, and is
there again in a pool process that was spawned.
"""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial, wraps
from inspect import signature
from typing import Any

from asgiref.sync import AsyncToSync
from celery import Celery, Task, canvas
from celery.contrib.django.task import DjangoTask
from celery.result import AsyncResult, ResultSet
from celery.signals import beat_init

from celery_safeguards import lineage
from celery_safeguards.db import callers
from celery_safeguards.producer import capture, eager, plans, results
from celery_safeguards.revocation import check

Method = Callable[..., Any]

#: The task that is inside `apply_async`, which in eager mode goes on to `apply`.
_being_called: ContextVar[Any] = ContextVar("being_called", default=None)


@cache
def install() -> None:
    _wrap(_send_task, Celery, "send_task")
    _wrap(_call_task, Task, "apply_async")
    _wrap(_apply_task, Task, "apply")
    _wrap(check.checking_items, Task, "__call__")
    _wrap(_replace, Task, "replace")
    for workflow in (canvas._chain, canvas.group, canvas._chord):
        _wrap(_apply_workflow, workflow, "apply_async")
    _wrap(_wait, AsyncResult, "get", "wait")
    _wrap(_wait, ResultSet, "join", "iter_native")
    _wrap(partial(_on_commit, "delay"), DjangoTask, "delay_on_commit")
    _wrap(partial(_on_commit, "apply_async"), DjangoTask, "apply_async_on_commit")
    _wrap(_enter_async, AsyncToSync, "__call__")
    beat_init.connect(_never_wait)


def _wrap(wrapper_for: Callable[[Method], Method], owner: type, *names: str) -> None:
    for name in names:
        stock = getattr(owner, name)
        setattr(owner, name, wraps(stock)(wrapper_for(stock)))


def _send_task(stock: Method) -> Method:
    later = list(signature(stock).parameters)[4:]

    def send_task(
        app: Any, name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        options.update(zip(later, more, strict=False))
        return capture.send_task(stock, app, name, args, kwargs, options)

    return send_task


def _call_task(stock: Method) -> Method:
    def apply_async(task: Any, /, *args: Any, **options: Any) -> Any:
        token = _being_called.set(task)
        try:
            return stock(task, *args, **options)
        finally:
            _being_called.reset(token)

    return apply_async


def _apply_task(stock: Method) -> Method:
    later = list(signature(stock).parameters)[3:]

    def apply(task: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if _being_called.get() is not task or not task.app.conf.task_always_eager:
            return stock(task, args, kwargs, *more, **options)
        _being_called.set(None)  # An `apply()` in the task's body is not this call.
        options.update(zip(later, more, strict=False))
        return eager.apply_task(stock, task, args, kwargs, options)

    return apply


def _apply_workflow(stock: Method) -> Method:
    def apply_async(workflow: Any, *args: Any, **options: Any) -> Any:
        if not workflow.app.conf.task_always_eager:
            result = stock(workflow, *args, **options)
            results.end_with_rollback(result)
            return result
        return eager.apply_workflow(stock, workflow, *args, **options)

    return apply_async


def _replace(stock: Method) -> Method:
    def replace(task: Any, *args: Any, **kwargs: Any) -> Any:
        token = lineage.replacing.set(task.request.id)
        try:
            return stock(task, *args, **kwargs)
        finally:
            lineage.replacing.reset(token)

    return replace


def _wait(stock: Method) -> Method:
    def wait(result: Any, *args: Any, **kwargs: Any) -> Any:
        results.refuse_to_wait_for_own_commit(result)
        return stock(result, *args, **kwargs)

    return wait


def _on_commit(plain_name: str, stock: Method) -> Method:
    def on_commit(task: Any, /, *args: Any, **kwargs: Any) -> None:
        # Celery's callback would call the task after the commit, too late to write its row.
        if capture.would_wait(task):
            getattr(task, plain_name)(*args, **kwargs)
        else:
            stock(task, *args, **kwargs)

    return on_commit


def _enter_async(stock: Method) -> Method:
    def enter_async(adapter: Any, /, *args: Any, **kwargs: Any) -> Any:
        with callers.lending_transactions():
            return stock(adapter, *args, **kwargs)

    return enter_async


def _never_wait(**_: Any) -> None:
    """With AUTOCOMMIT off, beat is in a transaction for ever."""
    plans.is_immediate.set(True)
