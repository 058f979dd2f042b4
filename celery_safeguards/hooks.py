"""Every method of Celery's that we wrap for the whole process.

On the classes, so that it needs no set-up, leaves a user's `task_cls` and `amqp_cls` alone, and is
there again in a pool process that was spawned.
"""

from collections.abc import Callable
from functools import cache, wraps
from inspect import signature
from typing import Any

from celery import Celery, Task, canvas
from celery.result import AsyncResult, ResultSet

from celery_safeguards.commit import eager, lineage, results, sending

Method = Callable[..., Any]


@cache
def install() -> None:
    _wrap(_send_task, Celery, "send_task")
    _wrap(_apply_task, Task, "apply_async")
    _wrap(_replace, Task, "replace")
    for workflow in (canvas._chain, canvas.group, canvas._chord):
        _wrap(_apply_workflow, workflow, "apply_async")
    _wrap(_wait, AsyncResult, "get", "wait")
    _wrap(_wait, ResultSet, "join", "iter_native")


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
        return sending.send_task(stock, app, name, args, kwargs, options)

    return send_task


def _apply_task(stock: Method) -> Method:
    later = list(signature(stock).parameters)[3:]

    def apply_async(
        task: Any, args: Any = None, kwargs: Any = None, *more: Any, **options: Any
    ) -> Any:
        if not task.app.conf.task_always_eager:
            return stock(task, args, kwargs, *more, **options)
        options.update(zip(later, more, strict=False))
        return eager.apply_task(stock, task, args, kwargs, options)

    return apply_async


def _apply_workflow(stock: Method) -> Method:
    def apply_async(workflow: Any, *args: Any, **options: Any) -> Any:
        if not workflow.app.conf.task_always_eager:
            return stock(workflow, *args, **options)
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
