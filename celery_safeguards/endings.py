"""Ending a task that will not run, so that nothing waits for it: result, workflow and locks."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from billiard.einfo import ExceptionInfo  # type: ignore[import-untyped]
from celery import Celery, states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import ChordError, TaskRevokedError
from celery.signals import task_failure, task_revoked

from celery_safeguards import canvas, signals
from celery_safeguards.contrib import locks
from celery_safeguards.policy import find_task
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe


def require_backend(app: Celery, task_name: str) -> None:
    """Raise while the result backend is away: a task ended then would stay PENDING."""
    backend = (find_task(app, task_name) or app).backend
    if backend.persistent and not isinstance(backend, DisabledBackend):
        backend.get_state("celery-safeguards-probe")


def skip(
    app: Celery,
    request: Context,
    cause: str,
    reason: str,
    *,
    is_stored: bool = False,
    events: Any = None,
) -> None:
    """End a task as REVOKED. In bulk, its result `is_stored` already, and `events` is open."""
    task = find_task(app, request.task)
    if not is_stored and stores_errors(task, request):
        with _or_logged(request, "store the result"):
            (task or app).backend.mark_as_revoked(request.id, reason, request=_alone(request))
    _end_the_rest(app, task, request, TaskRevokedError(reason), states.REVOKED)
    facts = {"terminated": False, "signum": None, "expired": cause == "expired"}
    task_revoked.send(sender=task, request=request, **facts)
    announce_skip(request, cause, reason)
    _send_event(app, request, "task-revoked", events, **facts)


def announce_skip(request: Context, cause: str, reason: str) -> None:
    signals.skipped.emit(
        request.task, task_id=request.id, queue=_queue(request), cause=cause, reason=reason
    )


def fail(app: Celery, request: Context, error: Exception, reason: str | None) -> None:
    """End a task as FAILURE, and call its errbacks. Give a `reason` if its row stays for replay."""
    task = find_task(app, request.task)
    if stores_errors(task, request):
        with _or_logged(request, "store the result"):
            (task or app).backend.mark_as_failure(request.id, error, request=_alone(request))
    _end_the_rest(app, task, request, error, states.FAILURE)
    # One at a time: on some releases of Celery, an errback that raises cancels the others.
    for errback in request.errbacks if isinstance(request.errbacks, list | tuple) else ():
        with _or_logged(request, "call an errback"):
            caller = _alone(request, errbacks=[errback])
            app.backend.mark_as_failure(request.id, error, request=caller, store_result=False)
    if reason is not None:
        queue = _queue(request)
        signals.given_up.emit(request.task, task_id=request.id, queue=queue, reason=reason)
    _send_event(app, request, "task-failed", None, exception=repr(error))


def call_failure_handlers(task: Any, request: Context, error: Exception) -> None:
    """What Celery would have called, had the task itself raised the error."""
    try:
        raise error
    except Exception:
        info = ExceptionInfo()
    call = {"args": request.args, "kwargs": request.kwargs}
    task.request_stack.push(request)
    try:
        with _or_logged(request, "call on_failure"):
            task.on_failure(error, request.id, *call.values(), info)
        task_failure.send(
            sender=task, task_id=request.id, exception=error, traceback=info.tb, einfo=info, **call
        )
    finally:
        task.request_stack.pop()


def stores_errors(task: Any, request: Context) -> bool:
    if task is None:
        return True
    ignored = vars(request).get("ignore_result")
    if ignored is None:
        ignored = task.ignore_result
    return bool(not ignored or task.store_errors_even_if_ignored)


def _alone(request: Context, errbacks: Any = None) -> Context:
    """The workflow is ours to end: Celery misses groups, links and nested chords."""
    return Context(vars(request), chain=None, chord=None, errbacks=errbacks)


def _end_the_rest(app: Celery, task: Any, request: Context, error: Exception, state: str) -> None:
    with _or_logged(request, "release the lock"):
        locks.release(task, request)
    with _or_logged(request, "end the workflow"):
        _end_workflow(app, request, error, state)


def _end_workflow(app: Celery, request: Context, error: Exception, state: str) -> None:
    tail = [request.chain, request.callbacks]
    if request.task == canvas.CHORD_UNLOCK and request.args:
        tail.append(request.args[1])
    ended = {request.id, None}
    members = [*([request] if request.chord else []), *_end_steps(app, tail, error, state, ended)]
    answers = [(member, state, error) for member in members]
    # The list grows: the body of one chord may be a member of the next.
    for member, _, _ in answers:
        failure = ChordError(f"Dependency {member.id} raised {error!r}")
        outer = _end_steps(app, member.chord, failure, states.FAILURE, ended)
        answers += [(body, states.FAILURE, failure) for body in outer]
    # Once its whole header has answered, a chord calls the errbacks of its body.
    for member, *outcome in answers:
        with _or_logged(member, "tell the chord"):
            member = Context(vars(member), chord=canvas.with_id(member.chord))
            (find_task(app, member.task) or app).backend.on_chord_part_return(member, *outcome)


def _end_steps(
    app: Celery, signatures: Any, error: Exception, state: str, ended: set[str | None]
) -> list[Context]:
    """Store the results of steps that will not run. Returns those that owe a chord an answer."""
    members = []
    for step, is_member in canvas.up_to_outer_chords(signatures):
        options = canvas.options_of(step)
        context = Context(
            options, task=step["task"], id=options.get("task_id"), group=options.get("group_id")
        )
        if context.id in ended:
            continue
        ended.add(context.id)
        task = find_task(app, context.task)
        backend = (task or app).backend
        if is_member:
            if backend.get_state(context.id) in states.READY_STATES:
                continue  # Another task before it has failed too, and has answered for it.
            members.append(context)
        if stores_errors(task, context):
            backend.store_result(context.id, error, state, request=context)
    return members


def _queue(request: Context) -> str:
    return (request.delivery_info or {}).get("routing_key") or ""


def _send_event(app: Celery, request: Context, event: str, events: Any, **fields: Any) -> None:
    """Call it last: with the broker away, it waits."""
    # Whether events are on is known only to the worker's main process, so always send it.
    if not request.is_eager:
        opened = nullcontext(events) if events else app.events.default_dispatcher(request.hostname)
        with _or_logged(request, "send the event"), opened as dispatcher:
            dispatcher.send(event, uuid=request.id, **fields)


@contextmanager
def _or_logged(request: Context, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        label = log.label(request.task, request.id)
        log.logger.error("Could not %s of task %s: %s", action, label, describe(error))
