"""What a worker can run: on which queues, which names, with which arguments."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ContextDecorator
from dataclasses import dataclass, field
from inspect import Parameter, Signature, getattr_static, ismethod, signature
from threading import Lock
from types import MethodType
from typing import Any

from celery import Task

from celery_safeguards import conf
from celery_safeguards.db import heartbeats
from celery_safeguards.db.sql import Connection

LONGEST_SHAPE = 2000

# The wrapper that `@transaction.atomic` and its kind make. It passes arguments on untouched.
_CONTEXT_DECORATOR = ContextDecorator()(lambda: None).__code__


def argument_check(task: Any) -> Callable[..., Any] | None:
    """A function that raises TypeError for arguments that do not fit. None if we cannot tell."""
    # People turn `typing` off when a hook changes the arguments on their way to the body.
    if task is None or not task.typing or task.Strategy != Task.Strategy:
        return None
    header: Callable[..., Any] | None = getattr(task, "__header__", None)
    # `delay` holds callers to the header. Any other check is wrong if the class rewrites calls.
    if any(_is_overridden(task, hook) for hook in ("__call__", "before_start")):
        return header
    try:
        # Not `task.run`, which `autoretry_for` and tracers replace on the instance.
        run = declared = getattr_static(type(task), "run").__get__(task, type(task))
        while getattr(run, "__code__", None) is _CONTEXT_DECORATOR:
            run = run.__wrapped__
        if run is declared and header:
            return header
        if ismethod(declared) and not ismethod(run):
            run = MethodType(run, task)
        return signature(run, follow_wrapped=False).bind
    except (AttributeError, TypeError, ValueError):
        return header


def _is_overridden(task: Any, method: str) -> bool:
    # Not Celery's `task_has_custom`: in a worker, it finds a `__call__` on every task.
    module = getattr(getattr(type(task), method), "__module__", None) or ""
    return not module.startswith(("celery.", "celery_safeguards."))


def parameters_of(task: Any) -> list[tuple[str, int, bool]] | None:
    if (check := argument_check(task)) is None:
        return None
    accepted = getattr(check, "__self__", None) or signature(check)
    return [(p.name, p.kind, p.default is not p.empty) for p in accepted.parameters.values()]


def shape_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """What decides whether arguments fit a signature, without their values."""
    shape = json.dumps([len(args), *sorted(kwargs)], separators=(",", ":"))
    return shape if len(shape) <= LONGEST_SHAPE else None


@dataclass(frozen=True)
class Capabilities:
    queues: Sequence[str] = ()
    #: Each name with its parameters as (name, kind, has a default); None takes anything.
    tasks: Mapping[str, Sequence[tuple[str, int, bool]] | None] = field(default_factory=dict)

    def can_run(self, task: str, queue: str, shape: str | None) -> bool:
        if queue not in self.queues or task not in self.tasks:
            return False
        if not shape or (parameters := self.tasks[task]) is None:
            return True
        try:
            count, *keywords = json.loads(shape)
            Signature(
                [
                    Parameter(name, kind, default=None if optional else Parameter.empty)  # type: ignore[arg-type]
                    for name, kind, optional in parameters
                ]
            ).bind(*[None] * min(count, len(parameters) + 1), **dict.fromkeys(keywords))
        except (TypeError, ValueError, RecursionError):
            return False
        return True

    def dump(self) -> str:
        return json.dumps({"queues": self.queues, "tasks": self.tasks})

    @classmethod
    def load(cls, text: str) -> "Capabilities":
        """One heartbeat that makes no sense must not stop every other worker's parking."""
        try:
            fields = json.loads(text)
            return cls(list(fields["queues"]), dict(fields["tasks"]))
        except (KeyError, TypeError, ValueError):
            return cls()


class OwnCapabilities:
    def __init__(self, consumer: Any) -> None:
        self._consumer, self._task_consumer = consumer, consumer.task_consumer
        self._reading = Lock()
        self._seen: object = None
        self._capabilities = Capabilities()

    def current(self) -> Capabilities:
        """The same object, until a queue or a task is added or removed."""
        with self._reading:
            return self._read()

    def _read(self) -> Capabilities:
        consumer, settings = self._consumer, conf.settings()
        queues = sorted(queue.name for queue in self._task_consumer.queues)
        names = list(consumer.strategies)
        if (queues, names) != self._seen:
            tasks = {name: parameters_of(consumer.app.tasks.get(name)) for name in names}
            tasks |= {old: tasks[new] for old, new in settings.renamed.items() if new in tasks}
            retired = [old for old, new in settings.renamed.items() if new in settings.retired]
            tasks |= dict.fromkeys([*retired, *settings.retired])
            self._seen, self._capabilities = (queues, names), Capabilities(queues, tasks)
        return self._capabilities


class WorkerRegistry:
    """The abilities of the live workers."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._workers: dict[int, Capabilities] = {}
        self._verdicts: dict[tuple[str, str, str | None], bool] = {}

    def refresh(self, connection: Connection) -> None:
        alive = heartbeats.alive(connection, self._namespace)
        if newcomers := [worker for worker in alive if worker not in self._workers]:
            for worker, text in heartbeats.capabilities(connection, newcomers).items():
                self._workers[worker] = Capabilities.load(text)
        self._workers = {worker: self._workers[worker] for worker in self._workers.keys() & alive}
        self._verdicts.clear()

    def can_run(self, task: str, queue: str, shape: str | None) -> bool:
        kind = (task, queue, shape)
        if kind not in self._verdicts:
            self._verdicts[kind] = any(worker.can_run(*kind) for worker in self._workers.values())
        return self._verdicts[kind]
