"""What a heartbeat says that a worker can run: on which queues, which names, which arguments."""

import json
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b
from inspect import Parameter, Signature
from typing import TypeAlias
from weakref import WeakValueDictionary

from celery_safeguards.db import heartbeats
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.protocols import Args, Kwargs
from celery_safeguards.utils.text import printable

MAX_CALL_SIGNATURE = 2000
#: A heartbeat can have a hundred kilobytes, so few are read at once.
HEARTBEATS_PER_READ = 5
#: How often a body goes round, at most, for workers that have not yet failed to decode it.
#: In a large or changing fleet there is always one.
MAX_BLIND_MISSES = 100
#: The column of an `undecoded_call` has 255 characters, for these two.
MAX_CONTENT_TYPE, MAX_FAILURES = 100, 10
_UNDECODED, _FAILURE = "?", "|"

#: Each as (name, kind, has a default).
Parameters: TypeAlias = Sequence[tuple[str, int, bool]]


def call_signature(args: Args, kwargs: Kwargs) -> str | None:
    """The count of a call's positional arguments and the names of the others, as JSON."""
    text = json.dumps([len(args), *sorted(kwargs)], separators=(",", ":"))
    return text if len(text) <= MAX_CALL_SIGNATURE else None


def undecoded_call(content_type: object, failures: Iterable[str] = ()) -> str:
    """What stands for the call signature of a message whose body a worker could not decode.

    `failures` has a digest for each way in which a worker that tried it has failed.
    """
    kind = printable(f"{_UNDECODED}{content_type}".replace(_FAILURE, " "), MAX_CONTENT_TYPE)
    return _FAILURE.join([kind, *sorted(set(failures))[:MAX_FAILURES]])


def failures_in(call: str | None) -> list[str]:
    return call.split(_FAILURE)[1:] if call and is_undecoded(call) else []


def is_undecoded(call: str | None) -> bool:
    return call is not None and call.startswith(_UNDECODED)


def _fits(call: str, parameters: Parameters) -> bool:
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
    #: Each name with its parameters; None takes anything.
    tasks: Mapping[str, Parameters | None] = field(default_factory=dict)
    #: Those that it accepts. Release 0.1 does not say, and throws away what it cannot decode.
    content_types: Sequence[str] | None = None
    #: Its own latest failures, as an `undecoded_call` has them. Only trying tells.
    undecoded: Sequence[str] = ()
    #: Where its app sends its tasks, whoever reads them there.
    routed_queues: Sequence[str] = ()

    def can_run(self, task: str, queue: str, call: str | None) -> bool:
        """`call` is a `call_signature` or an `undecoded_call`, if the message has one."""
        if queue not in self.queues or task not in self.tasks:
            return False
        if is_undecoded(call):
            failures = failures_in(call)
            accepted = [undecoded_call(each, failures) for each in self.content_types or ()]
            return call in accepted and set(failures).isdisjoint(self.undecoded)
        parameters = self.tasks[task]
        return not call or parameters is None or _fits(call, parameters)

    def dump(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def load(cls, text: str) -> "Capabilities":
        """One heartbeat that makes no sense must not stop every other worker's parking."""
        try:
            fields = json.loads(text)
            queues, tasks = _names(fields["queues"]), _shared_tasks(dict(fields["tasks"]))
            types = fields.get("content_types")
            undecoded, routed = (_names(fields.get(key)) for key in ("undecoded", "routed_queues"))
            return cls(queues, tasks, None if types is None else _names(types), undecoded, routed)
        except (KeyError, TypeError, ValueError):
            return cls()


def _names(listed: Iterable[object] | None) -> list[str]:
    return [sys.intern(str(name)) for name in listed or ()]


class _Tasks(dict[str, Parameters | None]):
    """A plain dictionary cannot be held weakly."""


# A fleet has few releases, and those have most names and signatures in common. Each is kept once.
_tasks_by_digest: WeakValueDictionary[bytes, _Tasks] = WeakValueDictionary()
_by_text: WeakValueDictionary[bytes, Capabilities] = WeakValueDictionary()
_by_heartbeat: WeakValueDictionary[int, Capabilities] = WeakValueDictionary()


def _shared_tasks(tasks: Mapping[str, Parameters | None]) -> _Tasks:
    key = blake2b(json.dumps(tasks, sort_keys=True).encode()).digest()
    if (shared := _tasks_by_digest.get(key)) is None:
        shared = _tasks_by_digest[key] = _Tasks(
            (sys.intern(name), each and _shared_parameters(tuple(map(tuple, each))))
            for name, each in tasks.items()
        )
    return shared


@lru_cache(maxsize=4096)
def _shared_parameters(parameters: Parameters) -> Parameters:
    return parameters


def of_workers(connection: Connection, workers: Collection[int]) -> dict[int, Capabilities]:
    """By the id of their heartbeat, without those that have left."""
    found = {worker: known for worker in workers if (known := _by_heartbeat.get(worker))}
    new = [worker for worker in workers if worker not in found]
    for start in range(0, len(new), HEARTBEATS_PER_READ):
        texts = heartbeats.capabilities(connection, new[start : start + HEARTBEATS_PER_READ])
        for worker, text in texts.items():
            found[worker] = _by_heartbeat[worker] = _load_once(text)
    return found


def _load_once(text: str) -> Capabilities:
    key = blake2b(text.encode()).digest()
    if (known := _by_text.get(key)) is None:
        known = _by_text[key] = Capabilities.load(text)
    return known


class WorkerRegistry:
    """The capabilities of the live workers."""

    def __init__(self) -> None:
        self._workers: dict[int, Capabilities] = {}
        self._answers: dict[tuple[str, str, str | None], bool] = {}

    def refresh(self, connection: Connection, alive: Collection[int]) -> None:
        self._workers = of_workers(connection, alive)
        self._answers.clear()

    def all(self) -> list[Capabilities]:
        return list(self._workers.values())

    def can_run(self, task: str, queue: str, call: str | None, misses: int | None = None) -> bool:
        """`misses` is how often the message has already missed a worker that seemed able to."""
        if (misses or 0) >= MAX_BLIND_MISSES and failures_in(call):
            return False
        key = (task, queue, call)
        if key not in self._answers:
            self._answers[key] = any(worker.can_run(*key) for worker in self._workers.values())
        return self._answers[key]
