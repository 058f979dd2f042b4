"""Celery's private names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from traceback import walk_tb

from celery import _state, canvas, states
from celery.backends.base import Backend as BaseBackend

from celery_safeguards.utils.protocols import App, Backend, Request, Result, Task

Chain, Chord = canvas._chain, canvas._chord
#: The name of the function that calls a task's body.
TRACER = "trace_task"


def active_apps() -> Iterable[App]:
    return list(_state._get_active_apps())


def current_app() -> App:
    """The app itself. Celery's public `current_app` is a proxy, and differs in each thread."""
    app: App = _state.get_current_app()
    return app


def registered_task(app: App, name: str) -> Task | None:
    """`app.tasks` would finalize the app, which stock Celery's `send_task` does not."""
    task: Task | None = app._tasks.get(name)  # type: ignore[attr-defined]
    return task


def current_task() -> Task | None:
    """The innermost task of this thread, also one that was called as a function."""
    task: Task | None = _state.get_current_task()
    return task


def current_worker_task() -> Task | None:
    task: Task | None = _state.get_current_worker_task()
    return task


def outermost_request() -> Request | None:
    tasks = _state._task_stack.stack
    return tasks[0].request_stack.stack[0] if tasks else None


@contextmanager
def running_as(task: Task, request: Request) -> Iterator[None]:
    """Make `task.request` this one, as it is for a task's own handlers."""
    stack = task.request_stack  # type: ignore[attr-defined]
    stack.push(request)
    try:
        yield
    finally:
        stack.pop()


def may_wait_for_results() -> bool:
    """False in a worker's pool, where result backends do not listen for a task that is called."""
    return not _state.task_join_will_block()


def polls_for_chords(backend: Backend) -> bool:
    """Whether a task polls for a chord's header, as it does unless the backend counts."""
    return type(backend).apply_chord is BaseBackend.apply_chord  # type: ignore[attr-defined]


def is_from_storing_success(error: BaseException | None) -> bool:
    """Whether the tracer met this error, or its cause, once the body had returned."""
    while error:
        callers = [frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)]
        if callers[:1] == [TRACER] and "mark_as_done" in callers[1:3]:
            return True
        error = error.__context__
    return False


def mark_revoked(result: Result, error: Exception) -> None:
    """On the object alone: the backend may be down, and the id may be used again."""
    vars(result)["_cache"] = {
        "task_id": result.id,
        "status": states.REVOKED,
        "result": error,
        "traceback": None,
        "children": [],
    }
