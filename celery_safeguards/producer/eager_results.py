"""The results of eager calls that have not run yet. Each turns into the real one in place."""

from collections.abc import Sequence
from typing import Any, NoReturn, cast

from celery import canvas, states
from celery.result import EagerResult
from kombu.utils.uuid import uuid

from celery_safeguards.compat.celery import Chain, Chord
from celery_safeguards.producer import results
from celery_safeguards.utils.protocols import Result


class StillPaused(RuntimeError):
    """From `get()`, which would otherwise wait for ever."""


class Awaited(EagerResult):  # type: ignore[misc]
    """Its task waits for a commit."""

    def __init__(self, task_id: str) -> None:
        super().__init__(task_id, None, states.PENDING)

    def ready(self) -> bool:
        return False

    def get(self, timeout: float | None = None, *args: object, **kwargs: object) -> NoReturn:
        raise results.deadlock(self.id, timeout)

    wait = get


class Suspended(Awaited):
    """Its task waits for a resume, or for a task that does."""

    def get(self, timeout: float | None = None, *args: object, **kwargs: object) -> NoReturn:
        raise StillPaused(f"Task {self.id} does not run until a paused scope is resumed.")

    wait = get


def stand_in(signature: Any, task_id: str | None, kind: type[Awaited] = Awaited) -> Result:
    """Fix the ids of a cloned workflow, and make what stands for its result."""
    task_id = task_id or signature.id
    if isinstance(signature, Chain) and signature.tasks:
        return stand_in(signature.tasks[-1], task_id, kind)
    if isinstance(signature, Chord) and signature.body:
        return stand_in(signature.body, task_id, kind)
    # Not `freeze`, whose results subscribe to a backend that eager mode does without.
    task_id = signature.options["task_id"] = task_id or uuid()
    if not isinstance(signature, canvas.group):
        return kind(task_id)
    signature.tasks = [canvas.maybe_signature(member, clone=True) for member in signature.tasks]
    members = [stand_in(each, None, kind) for each in signature.tasks]
    return cast(Result, signature.app.GroupResult(task_id, members))


def become(awaited: Result, result: Result) -> None:
    for pair in zip(_members(awaited), _members(result), strict=False):
        become(*pair)
    awaited.__class__, awaited.__dict__ = type(result), vars(result)


def end(awaited: Result, error: Exception, state: str) -> None:
    for member in _members(awaited):
        end(member, error, state)
    if isinstance(awaited, Awaited):
        become(awaited, EagerResult(awaited.id, error, state))


def _members(result: Result) -> Sequence[Result]:
    return getattr(result, "results", ())
