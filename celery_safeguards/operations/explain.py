"""Why a task is in the table and what happens to it next, in words."""

from contextlib import suppress
from dataclasses import dataclass
from reprlib import Repr
from typing import Any

from celery import states

from celery_safeguards import conf
from celery_safeguards.compat.django import alias_of
from celery_safeguards.compat.serializers import result_state
from celery_safeguards.db import revocations
from celery_safeguards.db.capabilities import is_undecoded
from celery_safeguards.db.revocations import reason_to_skip
from celery_safeguards.db.rows import FORMAT, IfLost, State, stored_header
from celery_safeguards.message import Header, Message
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import fit, queries, search
from celery_safeguards.operations.consumers import Consumers
from celery_safeguards.operations.formatting import counted, duration, iso, moment
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.status import OVERDUE_AFTER
from celery_safeguards.operations.storage import Storage
from celery_safeguards.relay.parked import patience_left
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span

MAX_ARGUMENTS_LENGTH = 1000
MAX_BODY_BYTES = 2**20
MAX_ROWS_EXPLAINED = 20
MAX_TRIES = 10

_PLAIN_STATES: dict[str, str] = {
    State.QUEUED: "It was sent to the broker, and has not started",
    State.RUNNING: "It has started, and has not ended",
    State.SUCCEEDED: "It ran to its end",
    State.ERRORED: "It ran, and has no retry left",
    State.REVOKED: "It was skipped on purpose",
}

_brief = Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxlist = _brief.maxdict = _brief.maxtuple = 20


@dataclass(frozen=True)
class Explanation:
    row: StoredMessage
    why: str
    next_step: str
    facts: dict[str, str]
    #: For those who may see them.
    arguments: str


def explain(storage: Storage, task_id: str) -> list[Explanation]:
    """One for each row with this id, in any namespace: a task's retries share its id."""
    keys = search.all_keys(storage, Selection(task_ids=[task_id]))[:MAX_ROWS_EXPLAINED]
    tries = _earlier_tries(storage, task_id)
    return [_explain(storage, row, tries) for row in search.messages(storage, keys)]


def _earlier_tries(storage: Storage, task_id: str) -> dict[str, str]:
    databases, now = storage.databases.values(), storage.now()
    found = [row for each in databases for row in each.run(queries.tries, task_id, MAX_TRIES - 1)]
    found.sort(key=lambda row: row.created_at, reverse=True)
    return {
        f"{back} back"
        if back > 1
        else "Last try": f"{moment(row.started_at or 0, now)} on {row.hostname}: {row.reason}"
        for back, row in enumerate(found[: MAX_TRIES - 1], 1)
    }


def not_found(storage: Storage, task_id: str) -> str:
    """What can be said of a task that has no row."""
    text = f"No stored message has the id {printable(task_id)!r}."
    with suppress(Exception):  # The result backend only adds a hint.
        if (state := result_state(storage.app, task_id)) not in (None, states.PENDING):
            return f"{text} Its result says {printable(str(state))}."
    return (
        f"{text} If the id is right, the broker or a worker has the task and it is not tracked, it "
        "ended longer ago than KEEP_FOR, or its transaction did not commit."
    )


def as_json(row: StoredMessage) -> dict[str, Any]:
    return {
        "id": row.task_id,
        "state": row.state,
        "task": row.task,
        "queue": row.queue,
        "scopes": Header.load(row.marks).scopes,
        "reason": row.reason,
        "stored_at": iso(row.created_at),
        "due_at": None if row.due_at is None else iso(row.due_at),
        "database": alias_of(row),
        "namespace": row.namespace,
    }


def next_in_brief(row: StoredMessage, now: int) -> str:
    if row.due_at is None:
        return "never" if row.state == State.FAILED else ""
    if row.due_at > now:
        return "sending" if row.owner is not None else duration(row.due_at - now)
    return "overdue" if now - row.due_at > span(OVERDUE_AFTER) else "now"


def _explain(storage: Storage, row: StoredMessage, tries: dict[str, str]) -> Explanation:
    now, message = storage.now(), _message(storage, row)
    header = message.header if message else Header.load(row.marks)
    facts = {
        "Task": row.task,
        "Id": row.task_id,
        "State": row.state,
        "Queue": row.queue,
        "Scopes": ", ".join(header.scopes or ()),
        "Stored": moment(row.created_at, now),
        "ETA": _epoch(message.eta if message else None, now),
        "Expires": _epoch(message.expires if message else None, now),
        "Started": moment(row.started_at, now) if row.started_at else "",
        "Worker": row.hostname,
        "Ended": moment(row.ended_at, now) if row.ended_at and row.state in State.ENDED else "",
        **tries,
        "Restarts": str(min(row.restarts, conf.settings().max_restarts) or ""),
        "Requeues": str(header.requeues or ""),
        "Failed sends": str(row.attempts or ""),
        "Size": counted(row.size, "byte") if row.size else "",
        "Database": alias_of(row),
        "Namespace": row.namespace,
    }
    sentences = _next_step(storage, row, message, now)
    return Explanation(
        row,
        why=printable(_why(row, now), 2000),
        next_step=printable(" ".join(sentences), 2000),
        facts={name: printable(value, 1000) for name, value in facts.items() if value},
        arguments=_arguments(storage.app, row, message),
    )


def _epoch(seconds: float | None, now: int) -> str:
    with suppress(TypeError, ValueError, OverflowError):
        return moment(span(seconds), now) if seconds else ""
    return ""


def _message(storage: Storage, row: StoredMessage) -> Message | None:
    content = storage.databases[alias_of(row)].run(queries.content, row, MAX_BODY_BYTES)
    if content and row.format <= FORMAT:
        with suppress(Exception):
            return Message.load(*content, stored_header(row.marks, row.created_at))
    return None


def _why(row: StoredMessage, now: int) -> str:
    # A reason either follows "it", or stands alone.
    reason = f"it {row.reason}" if row.reason.startswith("could") else row.reason
    if row.state == State.FAILED and row.in_doubt:
        return f"It was given up on: {reason}. Its result and its workflow were left alone."
    if row.state == State.FAILED and row.started_at:
        return f"It was given up on: {reason}."
    if row.state in _PLAIN_STATES:
        return (
            f"{_PLAIN_STATES[row.state]}: {reason}." if reason else f"{_PLAIN_STATES[row.state]}."
        )
    if row.state == State.FAILED:
        return f"It was given up on, and has not run: {reason or 'no reason was recorded'}."
    if row.state == State.PARKED:
        return f"A worker received it and could not run it: {reason or 'no reason was recorded'}."
    if row.state == State.HELD:
        text = "It is due later than HOLD_AFTER, so it waits here and not in a worker's memory."
    elif row.state == State.WAITING:
        text = "It was committed or replayed, and the broker does not have it yet."
    else:
        text = f"Its state, {row.state!r}, is one that this release does not know."
    return f"{text} At the last try, {reason}." if reason else text


def _next_step(
    storage: Storage, row: StoredMessage, message: Message | None, now: int
) -> list[str]:
    if row.format > FORMAT:
        return [
            f"A newer release of celery_safeguards wrote it (format {row.format}). "
            "Only that release can send, replay or discard it."
        ]
    if storage.owns(alias_of(row), row.origin, row.namespace) is False:
        return ["It is for another broker or database, so nothing here sends it. See `status`."]
    if row.state in State.ENDED:
        return [
            "Nothing, unless someone replays it."
            if row.size
            else "Nothing. Its arguments were not kept."
        ]
    if row.state == State.RUNNING:
        ends = "it starts again" if row.if_lost == IfLost.RESTART else "it fails"
        return [f"It runs to its end. If its worker dies first, {ends}."]
    live = search.live_relays(storage, row.namespace)
    has_outage = row.namespace == storage.namespace and bool(
        storage.broker_error or Consumers(storage, live).cut_off
    )
    if has_outage and row.due_at is not None:
        due = moment(row.due_at, now)
        sentences = [f"Its time to be sent is {due}, but the broker is away: see `status`."]
    else:
        sentences = [_schedule(row, now, has_relay=bool(live))]
    if message is None:
        return [*sentences, "Its row cannot be read, so sending it will fail. Discard it."]
    cutoffs = storage.main.run(revocations.cutoffs, row.namespace, message.header.scopes or ())
    if reason := reason_to_skip(message.header, cutoffs):
        return [*sentences, f"It will be skipped, not run: {reason}."]
    if _epoch(message.expires, now) and message.has_expired():
        return [*sentences, "It has expired, so it will end as REVOKED and not run."]
    workers = [relay for relay in live if row.queue in relay.capabilities.queues]
    if workers:
        return _with_workers(storage.app, row, message, workers, sentences, now)
    if has_outage:
        return [*sentences, "Which workers can run it is not known until the broker is back."]
    return [*sentences, f"No live worker is known to consume queue {row.queue}."]


def _with_workers(
    app: App,
    row: StoredMessage,
    message: Message,
    workers: list[search.Relay],
    sentences: list[str],
    now: int,
) -> list[str]:
    calls = (row.shape,) if row.shape else fit.calls_of(app, message)
    able = [
        relay.hostname
        for relay in workers
        if any(relay.capabilities.can_run(row.task, row.queue, call) for call in calls)
    ]
    if able:
        verb = "may be able to decode" if is_undecoded(row.shape) else "can run"
        return [*sentences, f"{counted(len(able), 'live worker')} {verb} it, such as {able[0]}."]
    cause = fit.why_not([relay.capabilities for relay in workers], row.task, calls[0])
    nobody = f"No live worker on queue {row.queue} can run it: {cause}."
    if row.state != State.PARKED or row.due_at is None:
        return [*sentences, nobody]
    due = max(row.due_at, now)
    fails_at = due + span(max(patience_left(message.header, due), 0))
    # In a backlog it is not sent when it is due, but an overdue one has a relay at fault.
    return [
        *(sentences if due == now else ()),
        nobody,
        f"It is sent as soon as one starts. If none does, it fails at {moment(fails_at, now)}.",
    ]


def _schedule(row: StoredMessage, now: int, has_relay: bool) -> str:
    if row.state == State.QUEUED and row.due_at is None:
        return "A worker has it, and will start it." if row.worker > 0 else "It waits for a worker."
    if row.due_at is None:
        return "Nothing happens until someone replays or discards it."
    if row.owner is not None and row.due_at > now:
        rest = duration(row.due_at - now)
        return f"It is being sent now. If that has not ended in {rest}, a relay takes over."
    if not has_relay:
        return f"Its time to be sent is {moment(row.due_at, now)}, but no relay is alive."
    if next_in_brief(row, now) == "overdue":
        return (
            f"It has been due for {duration(now - row.due_at)} though a relay is alive: "
            "the broker may be down, or the relays behind."
        )
    when = f"in {duration(row.due_at - now)}" if row.due_at > now else "now"
    return f"A relay sends it to queue {row.queue} {when}."


def _arguments(app: App, row: StoredMessage, message: Message | None) -> str:
    if message is None:
        return "(unreadable)" if row.size else "(not kept)"
    # Celery's own summaries come first: callers use them to keep secrets out of sight.
    summaries = [message.headers.get("argsrepr"), message.headers.get("kwargsrepr")]
    if summaries == [None, None]:
        if row.size > MAX_BODY_BYTES:
            return "(too large to show)"
        request = message.request(app, data_only=True)
        if request.args is None:
            kind = printable(str(message.content_type))
            return f"(not shown: a body of type {kind} that is not read here)"
        summaries = [_brief.repr(request.args), _brief.repr(request.kwargs)]
    text = printable("args={} kwargs={}".format(*summaries), MAX_ARGUMENTS_LENGTH + 1)
    return text if len(text) <= MAX_ARGUMENTS_LENGTH else f"{text[: MAX_ARGUMENTS_LENGTH - 3]}..."
