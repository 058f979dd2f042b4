"""Why a task is in the table and what happens to it next, in words."""

from contextlib import suppress
from dataclasses import dataclass
from reprlib import Repr
from typing import Any

from celery import Celery, states

from celery_safeguards import conf
from celery_safeguards.db import revocations
from celery_safeguards.db.rows import FORMAT, RawRow, State
from celery_safeguards.message import Header, Message
from celery_safeguards.operations import decoding, finding, fleet, reports
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Entry, Selection
from celery_safeguards.operations.status import OVERDUE_AFTER
from celery_safeguards.operations.wording import counted, duration, iso, moment
from celery_safeguards.revocation.cutoffs import reason_to_skip
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span

LONGEST_ARGUMENTS = 1000
LARGEST_BODY_READ = 2**20
MOST_ROWS_EXPLAINED = 20

_brief = Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxlist = _brief.maxdict = _brief.maxtuple = 20


@dataclass(frozen=True)
class Explanation:
    entry: Entry
    why: str
    next_step: str
    facts: dict[str, str]
    #: For those who may see them.
    arguments: str


def explain(places: Places, task_id: str) -> list[Explanation]:
    """One for each row with this id, in any namespace: a task's retries share its id."""
    keys = finding.all_keys(places, Selection(task_ids=[task_id]))[:MOST_ROWS_EXPLAINED]
    return [_explain(places, entry) for entry in finding.entries(places, keys)]


def absence(places: Places, task_id: str) -> str:
    """What can be said of a task that has no row."""
    text = f"No stored message has the id {printable(task_id)!r}."
    with suppress(Exception):  # The result backend only adds a hint.
        if (state := decoding.result_state(places.app, task_id)) not in (None, states.PENDING):
            return f"{text} Its result says {printable(str(state))}."
    return (
        f"{text} If the id is right, the broker or a worker has the task, it has ended, or its "
        "transaction did not commit. A parked task is also away for a moment at each requeue."
    )


def as_json(entry: Entry) -> dict[str, Any]:
    return {
        "id": entry.task_id,
        "state": entry.state,
        "task": entry.task,
        "queue": entry.queue,
        "scopes": Header.load(entry.header).scopes,
        "reason": entry.reason,
        "stored_at": iso(entry.created_at),
        "due_at": None if entry.due_at is None else iso(entry.due_at),
        "database": entry.database,
        "namespace": entry.namespace,
    }


def next_in_brief(entry: Entry, now: int) -> str:
    if entry.due_at is None:
        return "never"
    if entry.due_at > now:
        return "sending" if entry.owner is not None else duration(entry.due_at - now)
    return "overdue" if now - entry.due_at > span(OVERDUE_AFTER) else "now"


def _explain(places: Places, entry: Entry) -> Explanation:
    now, message = places.now(), _message(places, entry)
    header = message.header if message else Header.load(entry.header)
    facts = {
        "Task": entry.task,
        "Id": entry.task_id,
        "State": entry.state,
        "Queue": entry.queue,
        "Scopes": ", ".join(header.scopes or ()),
        "Stored": moment(entry.created_at, now),
        "ETA": _epoch(message.eta if message else None, now),
        "Expires": _epoch(message.expires if message else None, now),
        "Requeues": str(header.requeues or ""),
        "Failed sends": str(entry.attempts or ""),
        "Size": counted(entry.size, "byte"),
        "Database": entry.database,
        "Namespace": entry.namespace,
    }
    sentences = _next_step(places, entry, message, now)
    return Explanation(
        entry,
        why=printable(_why(entry, now), 2000),
        next_step=printable(" ".join(sentences), 2000),
        facts={name: printable(value, 1000) for name, value in facts.items() if value},
        arguments=_arguments(places.app, entry, message),
    )


def _epoch(seconds: float | None, now: int) -> str:
    with suppress(TypeError, ValueError, OverflowError):
        return moment(span(seconds), now) if seconds else ""
    return ""


def _message(places: Places, entry: Entry) -> Message | None:
    content = places.databases[entry.database].run(reports.content, entry.id, LARGEST_BODY_READ)
    if content and entry.format <= FORMAT:
        with suppress(Exception):
            names = (entry.id, entry.state, entry.task, entry.task_id, entry.queue)
            return (
                RawRow(*names, entry.attempts, entry.created_at, entry.header, *content)
                .read()
                .message
            )
    return None


def _why(entry: Entry, now: int) -> str:
    # A reason either follows "it", or stands alone.
    reason = f"it {entry.reason}" if entry.reason.startswith("could") else entry.reason
    if entry.state == State.FAILED:
        return f"It was given up on, and has not run: {reason or 'no reason was recorded'}."
    if entry.state == State.PARKED:
        return f"A worker received it and could not run it: {reason or 'no reason was recorded'}."
    if entry.state == State.HELD:
        text = "It is due later than HOLD_AFTER, so it waits here and not in a worker's memory."
    elif entry.state == State.WAITING:
        text = "It was committed or replayed, and the broker does not have it yet."
    else:
        text = f"Its state, {entry.state!r}, is one that this release does not know."
    return f"{text} At the last try, {reason}." if reason else text


def _next_step(places: Places, entry: Entry, message: Message | None, now: int) -> list[str]:
    if entry.format > FORMAT:
        return [
            f"A newer release of celery_safeguards wrote it (format {entry.format}). "
            "Only that release can send, replay or discard it."
        ]
    live = fleet.alive(places, entry.namespace)
    sentences = [_schedule(entry, now, has_relay=bool(live))]
    if message is None:
        return [*sentences, "Its row cannot be read, so sending it will fail. Discard it."]
    cutoffs = places.main.run(revocations.cutoffs, entry.namespace, message.header.scopes or ())
    if reason := reason_to_skip(message.header, cutoffs):
        return [*sentences, f"It will be skipped, not run: {reason}."]
    if _epoch(message.expires, now) and message.has_expired():
        return [*sentences, "It has expired, so it will end as REVOKED and not run."]
    able = [
        m.hostname for m in live if m.capabilities.can_run(entry.task, entry.queue, entry.shape)
    ]
    if able:
        return [*sentences, f"{counted(len(able), 'live worker')} can run it, such as {able[0]}."]
    if not any(entry.queue in member.capabilities.queues for member in live):
        return [*sentences, f"No live worker is known to consume queue {entry.queue}."]
    sentences.append(f"No live worker on queue {entry.queue} can run it.")
    if entry.state == State.PARKED:
        sentences.append(
            "It is sent as soon as one starts. If none does, it fails after MAX_REQUEUES "
            f"({conf.settings().max_requeues}); this is requeue {message.header.requeues or 0}."
        )
    return sentences


def _schedule(entry: Entry, now: int, has_relay: bool) -> str:
    if entry.due_at is None:
        return "Nothing happens until someone replays or discards it."
    if entry.owner is not None and entry.due_at > now:
        rest = duration(entry.due_at - now)
        return f"It is being sent now. If that has not ended in {rest}, a relay takes over."
    if not has_relay:
        return f"Its time to be sent is {moment(entry.due_at, now)}, but no relay is alive."
    if next_in_brief(entry, now) == "overdue":
        return (
            f"It has been due for {duration(now - entry.due_at)} though a relay is alive: "
            "the broker may be down, or the relays behind."
        )
    when = f"in {duration(entry.due_at - now)}" if entry.due_at > now else "now"
    return f"A relay sends it to queue {entry.queue} {when}."


def _arguments(app: Celery, entry: Entry, message: Message | None) -> str:
    if message is None:
        return "(unreadable)"
    # Celery's own summaries come first: callers use them to keep secrets out of sight.
    headers = message.headers if isinstance(message.headers, dict) else {}
    summaries = [headers.get("argsrepr"), headers.get("kwargsrepr")]
    if summaries == [None, None]:
        if entry.size > LARGEST_BODY_READ:
            return "(too large to show)"
        try:
            request = decoding.request_of(app, message)
        except Exception:
            return "(unreadable)"
        if request.args is None:
            kind = printable(str(message.content_type))
            return f"(not shown: a body of type {kind} that is not read here)"
        summaries = [_brief.repr(request.args), _brief.repr(request.kwargs)]
    text = printable("args={} kwargs={}".format(*summaries), LONGEST_ARGUMENTS + 1)
    return text if len(text) <= LONGEST_ARGUMENTS else f"{text[: LONGEST_ARGUMENTS - 3]}..."
