"""Naming the `on_commit` callback that sends a task, too late for the task's row to be written."""

from functools import partial
from inspect import CO_NESTED
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from django.db.transaction import get_connection

from celery_safeguards.compat import django as compat
from celery_safeguards.db.sql import Connection
from celery_safeguards.policy import policy_of
from celery_safeguards.producer import findings, frames
from celery_safeguards.producer.findings import Kind
from celery_safeguards.utils.protocols import Task

_EXCUSED = "safeguards_is_excused"


def excuse_last() -> None:
    """`delay_on_commit` has just added a callback, which looks like a user's own partial."""
    if isinstance(callback := compat.last_on_commit(get_connection()), partial):
        vars(callback)[_EXCUSED] = True


def report(callback: object, task: Task | None, name: str, block: str | None = None) -> None:
    """`block` is the one whose commit runs the callback. Under `TestCase` there is none."""
    policy = policy_of(task)
    if (
        (policy and not (policy.on_commit and policy.durable))
        or type(callback).__module__.startswith("celery_safeguards.")
        or hasattr(callback, _EXCUSED)
    ):
        return
    code = _users_code(callback)
    if method := _method_that_defers(task, code):
        site = f"{frames.start_of(method)} of a task class sends from an on_commit callback"
        findings.add(Kind.BASE_CLASS, site, f", such as task {name}")
    elif code and (code.co_flags & CO_NESTED or code.co_name == "<lambda>"):
        site = f"{frames.start_of(code)} is an on_commit callback that sends a task"
        findings.add(Kind.CALLBACK, site, f", such as {name}")
    elif code:  # It may be a dispatch helper, which many sites give their own tasks.
        site = f"{frames.start_of(code)} is an on_commit callback that sends task {name}"
        findings.add(Kind.CALLBACK, site, f", as after the block at {block}" if block else "")
    else:
        giver = f"The atomic block at {block}" if block else "Code under test"
        findings.add(Kind.CALLBACK, f"{giver} gives on_commit a method or a partial of task {name}")


def report_unrun(connection: Connection) -> None:
    """At the end of a `TestCase`'s transaction, which throws its callbacks away."""
    for callback in compat.on_commit_callbacks(connection):
        for task in _tasks_named_by(callback):
            report(callback, task, task.name)


def _tasks_named_by(callback: object) -> list[Task]:
    """The tasks that a callback plainly sends, as far as that shows without running it."""
    while isinstance(callback, partial):
        callback = callback.func
    values: list[Any] = []
    if isinstance(callback, MethodType) and callback.__name__ in frames.SENDING_METHODS:
        values = [callback.__self__]
    elif isinstance(callback, FunctionType):
        names = callback.__code__.co_names
        if "immediately" not in names and not set(names).isdisjoint(frames.SENDING_METHODS):
            values = [
                cell.cell_contents for cell in callback.__closure__ or () if cell != CellType()
            ]
            values += [*(callback.__defaults__ or ()), *map(callback.__globals__.get, names)]
            modules = [value for value in values if type(value) is ModuleType]
            values += [vars(module).get(name) for module in modules for name in names]
    return [value for value in values if frames.is_task(value)]


def _users_code(callback: object) -> CodeType | None:
    """None for the likes of `task.delay`, which say nothing of where they were added."""
    function = frames.innermost(callback)
    if not hasattr(function, "__code__"):
        function = type(function).__call__
    code: CodeType | None = getattr(function, "__code__", None)
    if code is None or code.co_name in frames.SENDING_METHODS:
        return None
    return None if frames.is_library(function.__module__) else code


def _method_that_defers(task: Task | None, callback: CodeType | None) -> CodeType | None:
    """The method of the task's own class that made the callback."""
    for owner in task.__class__.__mro__:
        for name in () if frames.is_library(owner.__module__) else frames.SENDING_METHODS:
            if isinstance(method := vars(owner).get(name), FunctionType):
                code: CodeType = frames.innermost(method).__code__
                if callback in code.co_consts if callback else "on_commit" in code.co_names:
                    return code
    return None
