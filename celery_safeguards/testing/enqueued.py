"""One captured task, and whether it is the one that a test asks about."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from inspect import Parameter
from reprlib import Repr
from typing import Any

from celery import Celery, Task, states
from celery.utils.time import maybe_iso8601
from celery.worker.strategy import proto1_to_proto2
from kombu import Message, serialization

from celery_safeguards.message import HEADER, Header, accepted_content
from celery_safeguards.policy import find_task
from celery_safeguards.utils.protocols import Args, Kwargs
from celery_safeguards.utils.signatures import signature
from celery_safeguards.utils.text import suggest

PAUSED = "PAUSED"

_short = Repr()
_short.maxstring = _short.maxother = 80


class EnqueuedTask:
    """A message that reached the broker. Its arguments are as a worker would get them."""

    def __init__(self, app: Celery, queue: str, message: Message) -> None:
        message.accept = accepted_content(app, data_only=False)
        self.app = app
        self.message = message
        if "task" in message.headers:
            self.body, self.headers = message.payload, message.headers
        else:
            self.body, self.headers, _, _ = proto1_to_proto2(message, message.payload)
        self.name: str = self.headers["task"]
        self.id: str = self.headers["id"]
        self.args: tuple[Any, ...] = tuple(self.body[0])
        self.kwargs: dict[str, Any] = self.body[1]
        self.queue = queue
        self.eta: datetime | None = maybe_iso8601(self.headers.get("eta"))
        self.scopes: list[str] = Header.load(self.headers.get(HEADER)).scopes or []
        #: Celery's name for how it ended, once it has been run. "REVOKED" if it was skipped, and
        #: "PAUSED" while it waits for a `resume`.
        self.state: str = states.PENDING
        #: What it returned or raised.
        self.result: Any = None

    def __repr__(self) -> str:
        due = f", due {self.eta.isoformat(timespec='seconds')}" if self.eta else ""
        state = "" if self.state == states.PENDING else f": {self.state}"
        return f"{call_text(self.name, self.args, self.kwargs)} on {self.queue!r}{due}{state}"


class Pattern:
    """A task and some of its arguments. One that is left out may be anything."""

    def __init__(self, task: Any, args: Args, kwargs: Kwargs) -> None:
        self._args, self._kwargs = args, kwargs
        self._name: str | None = task.name if isinstance(task, Task) else task
        if not isinstance(self._name, str | None):
            raise TypeError(f"Give a task or a task's name, not {_short.repr(task)}.")
        if isinstance(task, Task):
            _refuse_unknown_keywords(task, kwargs)

    def __str__(self) -> str:
        if self._name and not (self._args or self._kwargs):
            return self._name
        return call_text(self._name or "any task", self._args, self._kwargs)

    def matches(self, enqueued: EnqueuedTask) -> bool:
        if self._name not in (None, enqueued.name):
            return False
        task = find_task(enqueued.app, enqueued.name)
        parameters = list(signature(task.run).parameters.values()) if task else []
        defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        found = _by_name(parameters, (), defaults)
        found.update(_by_name(parameters, enqueued.args, enqueued.kwargs))
        return all(
            name in found and _is_same(wanted, found[name], enqueued.message.content_type)
            for name, wanted in _by_name(parameters, self._args, self._kwargs).items()
        )


def call_text(name: str, args: Args, kwargs: Kwargs) -> str:
    keywords = (f"{key}={_short.repr(value)}" for key, value in kwargs.items())
    return f"{name}({', '.join([*map(_short.repr, args), *keywords])})"


def _refuse_unknown_keywords(task: Task, kwargs: Kwargs) -> None:
    # Or a typing mistake would make `assert_not_enqueued` pass for ever.
    parameters = signature(task.run).parameters
    if all(parameter.kind is not Parameter.VAR_KEYWORD for parameter in parameters.values()):
        for name in kwargs.keys() - parameters.keys():
            raise TypeError(f"{task.name} has no parameter {name!r}. {suggest(name, parameters)}")


def _by_name(parameters: Sequence[Parameter], args: Args, kwargs: Kwargs) -> dict[str | int, Any]:
    names = {n: p.name for n, p in enumerate(parameters) if p.kind <= p.POSITIONAL_OR_KEYWORD}
    positional: dict[str | int, Any] = {names.get(n, n): value for n, value in enumerate(args)}
    positional.update(kwargs.items())
    return positional


def _is_same(wanted: Any, found: Any, content_type: str) -> bool:
    if wanted == found:
        return True
    with suppress(Exception):  # A tuple arrives as a list, say. Not every matcher can be encoded.
        serializer = serialization.registry.type_to_name[content_type]
        _, encoding, data = serialization.dumps(wanted, serializer)
        return bool(serialization.loads(data, content_type, encoding, [content_type]) == found)
    return False
