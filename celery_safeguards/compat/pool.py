"""Where a worker hands a task to its pool. Only `SafeguardsStep` installs this, on its own pool.

No signal comes before Celery stores STARTED, which a copy must not do, or after every way in which
a task can end.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

from billiard import active_children  # type: ignore[import-untyped]
from billiard.einfo import ExceptionInfo  # type: ignore[import-untyped]
from celery.exceptions import Ignore
from celery.worker import state as worker_state

from celery_safeguards.compat import patches
from celery_safeguards.utils.protocols import Consumer, WorkerRequest

#: What Celery's tracer returns: whether it failed, its value or its `ExceptionInfo`, its time.
TraceResult: TypeAlias = tuple[int, Any, float | None]


def wrap_apply_async(consumer: Consumer, wrapper: patches.Method) -> None:
    """Before the consumer starts, since each task's strategy then keeps the pool's method."""
    patches.wrap(consumer.pool, "apply_async", wrapper)


def keep_through_reconnects(consumer: Consumer) -> None:
    """At a lost connection, the prefork pool forgets jobs that its processes have, and run.

    Celery 5.4 forgets all of them. Their ends would then never be seen. A shutdown does the same,
    and then takes 30 seconds more, as a process waits for its last result to be read.
    """

    def on_close(stock: patches.Method, /) -> object:
        jobs = getattr(getattr(consumer.pool, "_pool", None), "_cache", {})
        written = {key: job for key, job in jobs.copy().items() if getattr(job, "_write_to", None)}
        try:
            return stock()
        finally:
            jobs.update({key: job for key, job in written.items() if not job.ready()})

    patches.wrap(consumer, "on_close", on_close)
    inner: Any = consumer
    inner.blueprint.on_close = inner.on_close  # A shutdown calls this copy.


def make_findable(request: WorkerRequest) -> None:
    """Celery finds a task by its id, and forgets that when any copy of it ends."""
    worker_state.requests[request.id] = request


def request_of(callback: Callable[..., object] | None) -> WorkerRequest | None:
    """The pool is given a request's methods, and not the request."""
    return getattr(callback, "__self__", None)


def error_in(result: TraceResult) -> BaseException | None:
    return exception_of(result[1]) if result[0] else None


def exception_of(info: Any) -> BaseException:
    error: BaseException = info.exception
    return error.exc if type(error).__name__ == "ExceptionWithTraceback" else error  # type: ignore[attr-defined]


@cache
def ignored() -> TraceResult:
    """What makes Celery ack a message, and do nothing else."""
    try:
        raise Ignore
    except Ignore:
        return 1, ExceptionInfo(internal=True), 0.0


def was_cancelled(request: WorkerRequest) -> bool:
    """As at a cold shutdown, or after a lost connection. Celery then stores no final result."""
    return bool(request._already_cancelled)  # type: ignore[attr-defined]


def is_shutting_down() -> bool:
    """Each is None, or the exit code to come."""
    return any(
        code is not None and code is not False
        for code in (worker_state.should_stop, worker_state.should_terminate)
    )


def has_pool_processes() -> bool:
    return bool(active_children())
