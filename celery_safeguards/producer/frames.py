"""Finding the user's own lines on the stack."""

import sys
from collections.abc import Iterator
from functools import partial
from inspect import CO_GENERATOR, CO_VARARGS, getargvalues, unwrap
from types import CodeType, FrameType, MethodType
from typing import Any

from celery import Signature, Task
from celery.local import Proxy

_LIBRARIES = frozenset(
    {
        "asgiref",
        "celery",
        "celery_once",
        "celery_safeguards",
        "celery_singleton",
        "contextlib",
        "ddtrace",
        "django",
        "django_tasks",
        "django_tasks_celery",
        "django_tasks_fennel",
        "sentry_sdk",
        "tenant_schemas_celery",
    }
)
#: A project's own base class may override these, and every call then passes through one line.
SENDING_METHODS = ("delay", "apply_async", "send_task", "delay_on_commit", "apply_async_on_commit")
UNKNOWN = "an unknown line"


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def line_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno} ({frame.f_code.co_name})"


def start_of(code: CodeType) -> str:
    return f"{code.co_filename}:{code.co_firstlineno} ({code.co_name})"


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


def innermost(function: Any) -> Any:
    """What a partial, a bound method or a decorated function calls in the end."""
    while isinstance(function, partial):
        function = function.func
    return unwrap(function)


def caller(task_name: str) -> tuple[str, str]:
    """The line that chose the task, and the line of the helper that sent it, if that is another."""
    users = (
        frame
        for frame in outwards(sys._getframe())
        if not is_library(module_of(frame)) and frame.f_code.co_name not in SENDING_METHODS
    )
    if (sender := next(users, None)) is None:
        return "A library", ""
    if _was_given(sender, task_name):
        for frame in users:
            if not _was_given(frame, task_name):
                return line_of(frame), line_of(sender)
    return line_of(sender), ""


def _was_given(frame: FrameType, task_name: str) -> bool:
    """Whether it is a dispatch helper, which gets the task, or a decorator's wrapper around it."""
    names, varargs, keywords, values = getargvalues(frame)
    if frame.f_code.co_flags & CO_VARARGS:
        names += frame.f_code.co_freevars
    given = [values.get(name) for name in names]
    if type(rest := values.get(varargs or "")) is tuple:
        given += rest
    if type(rest := values.get(keywords or "")) is dict:
        given += rest.values()
    return any(_stands_for(value, task_name) for value in given)


def is_task(value: object) -> bool:
    # By its type first: `isinstance` would evaluate a lazy object, such as `request.user`.
    return issubclass(type(value), Task | Proxy) and isinstance(value, Task)


def _stands_for(value: Any, task_name: str) -> bool:
    kind = type(value)
    if kind is MethodType:
        return _stands_for(value.__self__, task_name)
    if is_task(value):
        return bool(value.name == task_name)
    return issubclass(kind, Signature) or (kind is str and value == task_name)


def block_at(frame: FrameType | None) -> str:
    """The `with` line or the decorated function, from a frame that enters or leaves its block."""
    for each in outwards(frame):
        code, module = each.f_code, module_of(each)
        if module == "contextlib" and code.co_name == "inner":
            return _definition(each.f_locals.get("func"))
        is_manager = code.co_name in ("__enter__", "__exit__") or (
            code.co_flags & CO_GENERATOR and each.f_back and module_of(each.f_back) == "contextlib"
        )
        is_plumbing = module.startswith(("contextlib", "celery_safeguards.", "django.db.backends."))
        if not (is_manager or is_plumbing):
            return line_of(each)
    return UNKNOWN


def _definition(function: Any) -> str:
    # With ATOMIC_REQUESTS, all class-based views would be one function of Django's or DRF's.
    function = innermost(getattr(function, "view_class", getattr(function, "cls", function)))
    if code := getattr(function, "__code__", None):
        return start_of(code)
    named = function if isinstance(function, type) else type(function)
    return f"{named.__module__}.{named.__name__}"
