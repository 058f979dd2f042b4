"""Ending a task that will not run, so that nothing waits for it: result, workflow and locks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from celery import Celery, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError
from celery.signals import task_revoked

from celery_safeguards import locks, log, signals, workflows
from celery_safeguards.policy import find_task
from celery_safeguards.text import describe


def skip(app: Celery, request: Context, cause: str, reason: str) -> None:
    """End a task as REVOKED."""
    task = find_task(app, request.task)
    expired = cause == "expired"
    with _or_logged(request, "store the result"):
        backend = (task or app).backend
        backend.mark_as_revoked(
            request.id, reason, request=request, store_result=_stores_errors(task, request)
        )
    _end_the_rest(app, task, request, TaskRevokedError(reason), states.REVOKED)
    facts = {"terminated": False, "signum": None, "expired": expired}
    task_revoked.send(sender=task, request=request, **facts)
    _send_event(app, request, "task-revoked", **facts)
    announce_skip(request, cause, reason)


def announce_skip(request: Context, cause: str, reason: str) -> None:
    signals.skipped.emit(
        request.task, task_id=request.id, queue=_queue(request), cause=cause, reason=reason
    )


def fail(app: Celery, request: Context, error: Exception, reason: str) -> None:
    """End a task as FAILURE, and call its errbacks."""
    task = find_task(app, request.task)
    with _or_logged(request, "store the result"):
        # The tail is ours to end: Celery misses the groups in it, and would count chords twice.
        alone = Context(vars(request), chain=None)
        backend = (task or app).backend
        backend.mark_as_failure(
            request.id, error, request=alone, store_result=_stores_errors(task, request)
        )
    _end_the_rest(app, task, request, error, states.FAILURE)
    _send_event(app, request, "task-failed", exception=repr(error))
    signals.given_up.emit(request.task, task_id=request.id, queue=_queue(request), reason=reason)


def _end_the_rest(app: Celery, task: Any, request: Context, error: Exception, state: str) -> None:
    with _or_logged(request, "release the lock"):
        release = None
        # Arguments that do not fit the task cannot name its lock.
        with suppress(TypeError):
            if request.args is not None:
                release = locks.releaser(task, request.id, request.args, request.kwargs)
        if release:
            release()
    with _or_logged(request, "end the workflow"):
        _end_workflow(app, request, error, state)


def _end_workflow(app: Celery, request: Context, error: Exception, state: str) -> None:
    tail = {"chain": request.chain, "link": request.callbacks}
    doomed = workflows.following({**tail, "chord": request.chord})
    # The last step of a chain answers to the chord that the chain is in.
    members = [
        step
        for step in workflows.steps_in([request.chain, request.callbacks], headers=False)
        if workflows.options_of(step).get("chord")
    ]
    # A chord's backend fails its body, once the whole header has answered.
    chords = [request.chord, *(workflows.options_of(step)["chord"] for step in members)]
    ended = {
        request.id,
        None,
        *(workflows.options_of(body).get("task_id") for body in chords if body),
    }
    for step in doomed:
        context = _context(step)
        task = find_task(app, context.task)
        if context.id not in ended and _stores_errors(task, context):
            ended.add(context.id)
            (task or app).backend.store_result(context.id, error, state, request=context)
    for step in members:
        app.backend.on_chord_part_return(_context(step), state, error)


def _context(step: Mapping[str, Any]) -> Context:
    options = workflows.options_of(step)
    return Context(
        options, task=step["task"], id=options.get("task_id"), group=options.get("group_id")
    )


def _stores_errors(task: Any, request: Context) -> bool:
    if task is None:
        return True
    ignored = vars(request).get("ignore_result")
    if ignored is None:
        ignored = task.ignore_result
    return bool(not ignored or task.store_errors_even_if_ignored)


def _queue(request: Context) -> str:
    return (request.delivery_info or {}).get("routing_key") or ""


def _send_event(app: Celery, request: Context, event: str, **fields: Any) -> None:
    # Whether events are on is known only to the worker's main process, so always send it.
    if not request.is_eager:
        with (
            _or_logged(request, "send the event"),
            app.events.default_dispatcher(hostname=request.hostname) as dispatcher,
        ):
            dispatcher.send(event, uuid=request.id, **fields)


@contextmanager
def _or_logged(request: Context, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        label = log.label(request.task, request.id)
        log.logger.error("Could not %s of task %s: %s", action, label, describe(error))
