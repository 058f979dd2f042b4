"""Whether the live workers could run a stored task, before any of them has received it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from celery_safeguards.db.capabilities import Capabilities, call_signature, is_undecoded
from celery_safeguards.db.rows import State
from celery_safeguards.message import HEADER, Header, Message
from celery_safeguards.operations import queries
from celery_safeguards.operations.queries import Group, Selection
from celery_safeguards.operations.search import Relay
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.protocols import App
from celery_safeguards.worker.keywords import callers_keywords

#: Of one task and queue, how many rows with no call signature have their body read, and how large.
MAX_BODIES, MAX_BODY_BYTES = 200, 2**16


class Unrunnable(NamedTuple):
    group: Group
    total: int
    cause: str


def calls_of(app: App, message: Message) -> tuple[str | None, ...]:
    """Its call signatures. As in a worker, it fits with or without what a receiver has added."""
    if message.header.call_signature:
        return (message.header.call_signature,)
    request = message.request(app, data_only=True)
    with suppress(AttributeError, TypeError):  # Anyone may have written the body.
        if request.args is not None and (kwargs := request.kwargs) is not None:
            own = callers_keywords(kwargs, {**message.headers, HEADER: message.header.dump()})
            return call_signature(request.args, kwargs), call_signature(request.args, own)
    return (None,)


def why_not(workers: Sequence[Capabilities], task: str, call: str | None) -> str:
    """For a task that none of these workers can run."""
    if not any(task in worker.tasks for worker in workers):
        return "its name is not registered"
    return "its body cannot be decoded" if is_undecoded(call) else "its arguments do not fit"


def unrunnable_held(
    storage: Storage, groups: Sequence[Group], relays: Sequence[Relay]
) -> Iterator[Unrunnable]:
    """The held tasks whose queue has workers, none of which could run them."""
    for group in groups:
        workers = [
            relay.capabilities
            for relay in (relays if group.state == State.HELD else ())
            if relay.namespace == group.namespace and group.queue in relay.capabilities.queues
        ]
        if not workers:
            continue
        causes: Counter[str] = Counter()
        for calls, total in _count_calls(storage, group, workers).items():
            if not any(w.can_run(group.task, group.queue, c) for w in workers for c in calls):
                causes[why_not(workers, group.task, calls[0])] += total
        yield from (Unrunnable(group, total, cause) for cause, total in causes.items())


def _count_calls(
    storage: Storage, group: Group, workers: Sequence[Capabilities]
) -> Counter[tuple[str | None, ...]]:
    parameters = [worker.tasks[group.task] for worker in workers if group.task in worker.tasks]
    if not parameters or None in parameters:  # The name alone decides.
        return Counter({(None,): group.total})
    run = storage.databases[group.database].run
    selection = Selection(
        group.namespace, [group.state], [group.task], [group.queue], without=storage.left_origins
    )
    found: Counter[tuple[str | None, ...]] = Counter()
    for call, total in run(queries.call_signatures, selection):
        found[call,] = total
    if found.pop(("",), None):
        oldest = run(queries.without_call_signature, selection, MAX_BODIES, MAX_BODY_BYTES)
        for marks, envelope, body in oldest:
            with suppress(Exception):  # The relay reports a row that cannot be read.
                message = Message.load(envelope, bytes(body), Header.load(marks))
                found[calls_of(storage.app, message)] += 1
    return found
