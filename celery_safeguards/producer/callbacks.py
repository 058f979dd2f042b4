"""Naming the `on_commit` callback that sends a task, too late for the task's row to be written."""

from functools import partial
from inspect import CO_NESTED
from types import CodeType, FrameType, FunctionType

from django.db.transaction import get_connection

from celery_safeguards.compat import django as compat
from celery_safeguards.producer import findings, frames
from celery_safeguards.producer.findings import Kind
from celery_safeguards.utils.protocols import Task

_EXCUSED = "safeguards_is_excused"


def excuse_last() -> None:
    """`delay_on_commit` has just added a callback, which looks like a user's own partial."""
    if isinstance(callback := compat.last_on_commit(get_connection()), partial):
        vars(callback)[_EXCUSED] = True


def report(runner: FrameType, task: Task | None, name: str) -> None:
    """`runner` is the frame in which Django calls the callback."""
    callback = compat.callback_run_by(runner)
    is_ours = type(callback).__module__.startswith("celery_safeguards.")
    if is_ours or hasattr(callback, _EXCUSED):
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
        findings.add(Kind.CALLBACK, site, f", as after the block at {frames.block_at(runner)}")
    elif frames.module_of(runner).startswith("django.test"):  # Its block has left the stack.
        site = f"on_commit is given a method or a partial of task {name}"
        findings.add(Kind.CALLBACK, site, f", as in the test at {frames.block_at(runner)}")
    else:
        block = f"The atomic block at {frames.block_at(runner)}"
        findings.add(Kind.CALLBACK, f"{block} gives on_commit a method or a partial of task {name}")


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
