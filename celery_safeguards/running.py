"""The task that is running in this thread, as the origin of what it sends."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from celery._state import _task_stack, get_current_worker_task

from celery_safeguards.message import HEADER, Header


@dataclass(slots=True)
class Origin:
    header: Header
    #: The cutoffs that this task set itself. What it sends afterwards outlives them.
    own_cutoffs: dict[str, int] = field(default_factory=dict)

    def stamps(self) -> dict[str, int]:
        """For each scope that it has or carries, when its further work counts as created."""
        scopes = [*(self.header.scopes or ()), *(self.header.inherited or ())]
        return {
            scope: max(stamp, self.own_cutoffs.get(scope, 0))
            for scope in scopes
            if (stamp := self.header.stamp_for(scope)) is not None
        }


# Not on the request, which users log and serialize.
_origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()


def task() -> Any:
    return get_current_worker_task()


def in_worker() -> bool:
    current = task()
    return current is not None and not current.request.is_eager


def header_of(request: Any) -> str | None:
    # Sentry's own header replaces `request.headers`, and eager tasks have nothing else.
    return getattr(request, HEADER, None) or (request.headers or {}).get(HEADER)


def is_inline(request: Any) -> bool:
    """Whether it came from `apply()`, and so has no message and no stamp."""
    return bool(request.is_eager) and header_of(request) is None


def origin_of(request: Any) -> Origin:
    if is_inline(request) and (stack := _task_stack.stack):
        request = stack[0].request_stack.stack[0]  # It is a part of the task that applied it.
    if (origin := _origins.get(request)) is None:
        origin = _origins[request] = Origin(Header.load(header_of(request)))
    return origin
