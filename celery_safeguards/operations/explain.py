"""A task's story, why it is in its state, and what happens to it next."""

from contextlib import suppress
from dataclasses import dataclass
from reprlib import Repr
from typing import Any

from celery import states

from celery_safeguards import conf
from celery_safeguards.compat.django import alias_of
from celery_safeguards.compat.serializers import result_state
from celery_safeguards.db.rows import FORMAT, State, stored_header
from celery_safeguards.message import Header, Message
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import history, queries, search, story
from celery_safeguards.operations.formatting import duration, iso, quoted
from celery_safeguards.operations.outlook import next_in_brief as next_in_brief
from celery_safeguards.operations.outlook import next_step
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.reasons import explained
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import printable, readable_stored
from celery_safeguards.utils.timestamps import span

MAX_ARGUMENTS_LENGTH = 1000
MAX_BODY_BYTES = 2**20
MAX_ROWS_EXPLAINED = 20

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
    #: Its story. `history.of_task` has who replayed or discarded it.
    facts: dict[str, str]
    #: For those who may see arguments, since an error's text may quote them.
    arguments: str
    error: str


def explain(storage: Storage, task_id: str) -> list[Explanation]:
    """One for each row with this id, in any namespace: an id can be sent twice."""
    keys = search.all_keys(storage, Selection(task_ids=[task_id]))[:MAX_ROWS_EXPLAINED]
    return [_explain(storage, row) for row in search.messages(storage, keys)]


def not_found(storage: Storage, task_id: str) -> str:
    """What can be said of a task that has no row."""
    now, task_id = storage.now(), search.as_celery_writes(task_id)
    traces = [history.describe(entry, now) for entry in history.of_task(storage, task_id, limit=1)]
    if last_try := story.earlier_tries(storage, task_id).get("Last try"):
        traces.append(f"Its last try on record was at {readable_stored(last_try, 1000)}.")
    kept_for = duration(span(conf.settings().keep_for))
    gone = (
        f"it ended over {kept_for} ago (KEEP_FOR), or it is not tracked: that takes a durable "
        "safe_task, or ALL_TASKS."
    )
    result = None
    with suppress(Exception):  # The result backend only adds a hint.
        result = result_state(storage.app, task_id)
    if result not in (None, states.PENDING):
        causes = f"Its result says {printable(str(result))}. It has no row since {gone}"
    else:
        backend = "has nothing on it" if result else "cannot be asked here"
        never = (
            "the id is mistyped, its transaction has not committed or was rolled back, "
            "it is a later step of a workflow and has not been sent, "
        )
        causes = f"The result backend {backend}. Either {'' if traces else never}{gone}"
    return " ".join([f"No stored message has the id {quoted(task_id)}.", *traces, causes])


def as_json(row: StoredMessage) -> dict[str, Any]:
    has_ended = row.state in (State.FAILED, *State.ENDED)
    return {
        "id": row.task_id,
        "state": row.state,
        "task": row.task,
        "queue": row.queue,
        "scopes": Header.load(row.marks).scopes,
        "reason": row.reason,
        "stored_at": iso(row.created_at),
        "due_at": None if row.due_at is None else iso(row.due_at),
        "started_at": None if row.started_at is None else iso(row.started_at),
        "ended_at": iso(row.ended_at) if row.ended_at and has_ended else None,
        "worker": row.hostname or None,
        "parent_id": row.parent_id or None,
        "database": alias_of(row),
        "namespace": row.namespace,
    }


def _explain(storage: Storage, row: StoredMessage) -> Explanation:
    message = _message(storage, row)
    return Explanation(
        row,
        why=readable_stored(_why(row), 2000),
        next_step=readable_stored(" ".join(next_step(storage, row, message)), 2000),
        facts=story.facts(storage, row, message),
        arguments=_arguments(storage.app, row, message),
        error=readable_stored(row.error, MAX_ARGUMENTS_LENGTH),
    )


def _message(storage: Storage, row: StoredMessage) -> Message | None:
    content = storage.databases[alias_of(row)].run(queries.content, row, MAX_BODY_BYTES)
    if content and row.format <= FORMAT:
        with suppress(Exception):
            return Message.load(*content, stored_header(row.marks, row.created_at))
    return None


def _why(row: StoredMessage) -> str:
    reason = explained(row.reason)
    if row.state == State.PAUSED:  # Its reason names one scope, which may since have been resumed.
        return "A worker received it while its scope was paused, so it waits here."
    if row.state == State.WAITING and row.is_revoked:
        return "Its id was revoked through Celery, and it waits here to be ended."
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
        text = "It was committed, resumed or replayed, and the broker does not have it yet."
    else:
        text = f"Its state, {row.state!r}, is one that this release does not know."
    return f"{text} At the last try, {reason}." if reason else text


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
    return readable_stored("args={} kwargs={}".format(*summaries), MAX_ARGUMENTS_LENGTH)
