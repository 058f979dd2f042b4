"""What a worker can run: on which queues, which names, with which arguments."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ContextDecorator
from dataclasses import dataclass, field
from inspect import Parameter, Signature, getattr_static, ismethod
from threading import Lock
from types import MethodType

from celery_safeguards import conf
from celery_safeguards.compat import consumer as compat
from celery_safeguards.db import heartbeats
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.protocols import Args, Consumer, Kwargs, Task
from celery_safeguards.utils.signatures import signature

MAX_CALL_SIGNATURE = 2000

# The wrapper that `@transaction.atomic` and its kind make. It passes arguments on untouched.
_CONTEXT_DECORATOR = ContextDecorator()(lambda: None).__code__


def argument_check(task: Task | None) -> Callable[..., object] | None:
    """A function that raises TypeError for arguments that do not fit. None if we cannot tell."""
    # People turn `typing` off when a hook changes the arguments on their way to the body.
    if task is None or not task.typing or compat.has_own_strategy(task):
        return None
    celerys_check = compat.argument_check_of_delay(task)
    # `delay` holds callers to Celery's check. Any other is wrong if the class rewrites calls.
    if any(_is_overridden(task, hook) for hook in ("__call__", "before_start")):
        return celerys_check
    try:
        # Not `task.run`, which `autoretry_for` and tracers replace on the instance.
        declared = getattr_static(type(task), "run").__get__(task, type(task))
        body = _under_context_decorators(declared, task)
        if body is declared and celerys_check:
            return celerys_check
        return signature(body, follow_wrapped=False).bind
    except (AttributeError, TypeError, ValueError):
        return celerys_check


def _under_context_decorators(run: Callable[..., object], task: Task) -> Callable[..., object]:
    body = run
    while getattr(body, "__code__", None) is _CONTEXT_DECORATOR:
        body = body.__wrapped__  # type: ignore[attr-defined]
    return MethodType(body, task) if ismethod(run) and not ismethod(body) else body


def _is_overridden(task: Task, method: str) -> bool:
    # Not Celery's `task_has_custom`: in a worker, it finds a `__call__` on every task.
    module = getattr(getattr(type(task), method), "__module__", None) or ""
    return not module.startswith(("celery.", "celery_safeguards."))


def parameters_of(task: Task | None) -> list[tuple[str, int, bool]] | None:
    """Each parameter as (name, kind, has a default). None if we cannot tell."""
    if (check := argument_check(task)) is None:
        return None
    accepted = getattr(check, "__self__", None) or signature(check)
    return [(p.name, p.kind, p.default is not p.empty) for p in accepted.parameters.values()]


def call_signature(args: Args, kwargs: Kwargs) -> str | None:
    """The count of a call's positional arguments and the names of the others, as JSON."""
    text = json.dumps([len(args), *sorted(kwargs)], separators=(",", ":"))
    return text if len(text) <= MAX_CALL_SIGNATURE else None


def _fits(call: str, parameters: Sequence[tuple[str, int, bool]]) -> bool:
    """Both come from other processes, and may make no sense."""
    try:
        count, *keywords = json.loads(call)
        Signature(
            [
                Parameter(name, kind, default=None if optional else Parameter.empty)  # type: ignore[arg-type]
                for name, kind, optional in parameters
            ]
        ).bind(*[None] * min(count, len(parameters) + 1), **dict.fromkeys(keywords))
    except (TypeError, ValueError, RecursionError):
        return False
    return True


@dataclass(frozen=True)
class Capabilities:
    queues: Sequence[str] = ()
    #: Each name with its parameters as (name, kind, has a default); None takes anything.
    tasks: Mapping[str, Sequence[tuple[str, int, bool]] | None] = field(default_factory=dict)

    def can_run(self, task: str, queue: str, call: str | None) -> bool:
        """`call` is a `call_signature`, if the message has one."""
        if queue not in self.queues or task not in self.tasks:
            return False
        parameters = self.tasks[task]
        return not call or parameters is None or _fits(call, parameters)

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
    def __init__(self, consumer: Consumer) -> None:
        self._consumer, self._task_consumer = consumer, consumer.task_consumer
        self._lock = Lock()
        self._seen: object = None
        self._capabilities = Capabilities()

    def current(self) -> Capabilities:
        """The same object, until a queue or a task is added or removed."""
        with self._lock:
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
    """The capabilities of the live workers."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._workers: dict[int, Capabilities] = {}
        self._answers: dict[tuple[str, str, str | None], bool] = {}

    def refresh(self, connection: Connection) -> None:
        alive = heartbeats.alive(connection, self._namespace)
        if new := [worker for worker in alive if worker not in self._workers]:
            for worker, text in heartbeats.capabilities(connection, new).items():
                self._workers[worker] = Capabilities.load(text)
        self._workers = {worker: self._workers[worker] for worker in self._workers.keys() & alive}
        self._answers.clear()

    def can_run(self, task: str, queue: str, call: str | None) -> bool:
        key = (task, queue, call)
        if key not in self._answers:
            self._answers[key] = any(worker.can_run(*key) for worker in self._workers.values())
        return self._answers[key]
