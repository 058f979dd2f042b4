"""What a heartbeat says that a worker can run: on which queues, which names, which arguments."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import Parameter, Signature

from celery_safeguards.db import heartbeats
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.protocols import Args, Kwargs

MAX_CALL_SIGNATURE = 2000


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


class WorkerRegistry:
    """The capabilities of the live workers."""

    def __init__(self) -> None:
        self._workers: dict[int, Capabilities] = {}
        self._answers: dict[tuple[str, str, str | None], bool] = {}

    def refresh(self, connection: Connection, alive: Collection[int]) -> None:
        if new := [worker for worker in alive if worker not in self._workers]:
            for worker, text in heartbeats.capabilities(connection, new).items():
                self._workers[worker] = Capabilities.load(text)
        self._workers = {worker: self._workers[worker] for worker in self._workers.keys() & alive}
        self._answers.clear()

    def all(self) -> list[Capabilities]:
        return list(self._workers.values())

    def can_run(self, task: str, queue: str, call: str | None) -> bool:
        key = (task, queue, call)
        if key not in self._answers:
            self._answers[key] = any(worker.can_run(*key) for worker in self._workers.values())
        return self._answers[key]
