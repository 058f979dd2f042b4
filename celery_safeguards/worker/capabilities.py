"""Reading from this worker's tasks and queues what it can run."""

from collections.abc import Callable
from contextlib import ContextDecorator
from dataclasses import replace
from inspect import getattr_static, ismethod
from threading import Lock
from types import MethodType

from celery_safeguards import conf
from celery_safeguards.compat import consumer as compat
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.message import accepted_content
from celery_safeguards.relay.unread import routed_queues
from celery_safeguards.utils.protocols import Consumer, Task
from celery_safeguards.utils.signatures import signature

#: How many of its latest failures to decode a body a heartbeat lists.
MAX_UNDECODED = 200

# The wrapper that `@transaction.atomic` and its kind make. It passes arguments on untouched.
_CONTEXT_DECORATOR = ContextDecorator()(lambda: None).__code__


def argument_check(task: Task | None) -> Callable[..., object] | None:
    """A function that raises TypeError for arguments that do not fit. None if we cannot tell."""
    # People turn `typing` off when a hook changes the arguments on their way to the body.
    if task is None or not task.typing or compat.has_own_strategy(task):
        return None
    celerys_check = compat.argument_check_of_delay(task)
    # These hooks may change the arguments, so only the check that `delay` makes is safe.
    if has_own_hooks(task):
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


def has_own_hooks(task: Task) -> bool:
    return any(_is_overridden(task, hook) for hook in ("__call__", "before_start"))


def _is_overridden(task: Task, method: str) -> bool:
    # Not Celery's `task_has_custom`: in a worker, it finds a `__call__` on every task.
    return compat.is_projects_own(getattr(type(task), method))


def parameters_of(task: Task | None) -> list[tuple[str, int, bool]] | None:
    """Each parameter as (name, kind, has a default). None if we cannot tell."""
    if (check := argument_check(task)) is None:
        return None
    accepted = getattr(check, "__self__", None) or signature(check)
    return [(p.name, p.kind, p.default is not p.empty) for p in accepted.parameters.values()]


class OwnCapabilities:
    def __init__(self, consumer: Consumer) -> None:
        self._consumer, self._task_consumer = consumer, consumer.task_consumer
        self._lock = Lock()
        self._seen: object = None
        self._capabilities = Capabilities()
        self._undecoded: tuple[str, ...] = ()

    def note_undecoded(self, failure: str) -> None:
        """With no lock, since the consumer's loop calls it."""
        if failure not in self._undecoded:
            self._undecoded = (*self._undecoded, failure)[-MAX_UNDECODED:]

    def current(self) -> Capabilities:
        """The same object, until something in it changes."""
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
            types = sorted(accepted_content(consumer.app, data_only=False))
            self._capabilities = Capabilities(queues, tasks, types, (), routed_queues(consumer.app))
            self._seen = queues, names
        if self._capabilities.undecoded != self._undecoded:
            self._capabilities = replace(self._capabilities, undecoded=self._undecoded)
        return self._capabilities
