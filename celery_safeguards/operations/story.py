"""What has happened to a task so far, as named facts that anyone who may view it can see."""

from contextlib import suppress

from celery_safeguards import conf
from celery_safeguards.compat.django import alias_of
from celery_safeguards.db.rows import State
from celery_safeguards.message import Header, Message
from celery_safeguards.models import StoredMessage
from celery_safeguards.operations import queries
from celery_safeguards.operations.formatting import counted, duration, moment
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.text import readable_stored
from celery_safeguards.utils.timestamps import span

MAX_TRIES = 10


def facts(storage: Storage, row: StoredMessage, message: Message | None) -> dict[str, str]:
    now, header = storage.now(), Header.load(row.marks)

    def when(instant: int | None) -> str:
        return moment(instant, now) if instant else ""

    # Each try has a row of its own, and the first one has the call.
    earlier, first = 0, row
    if header.follows is not None:
        earlier, oldest = storage.databases[alias_of(row)].run(queries.first_try, row.task_id)
        first = oldest or row
    is_resting = row.state in (State.FAILED, *State.ENDED)
    found = {
        "Task": row.task,
        "Id": row.task_id,
        "State": row.state,
        "Queue": row.queue,
        "Scopes": ", ".join(header.scopes or ()),
        "Parent": first.parent_id,
        "Called": when(first.created_at - first.called_ago) if first.format > 1 else "",
        "Committed": when(first.created_at) if first.called_ago else "",
        "Stored": "" if first.format > 1 else when(first.created_at),
        "ETA": epoch(message.eta if message else None, now),
        "Expires": epoch(message.expires if message else None, now),
        **earlier_tries(storage, row.task_id),
        "Parked" if header.requeues or header.misses else "Set aside": when(header.kept_at),
        "Paused": when(row.paused_at),
        "Queued": when(
            min(row.aged_from or 0, now) if row.state == State.QUEUED else row.queued_at
        ),
        _start_label(row): when(row.started_at) + _wait(row),
        "Worker": row.hostname,
        "Ended": when(row.ended_at) if is_resting else "",
        "Tries": str(_tries(row, message, earlier) or ""),
        "Restarts": str(min(row.restarts, conf.settings().max_restarts) or ""),
        "Requeues": str(header.requeues or ""),
        "Failed sends": str(row.attempts or ""),
        "Size": counted(row.size, "byte") if row.size else "",
        "Database": alias_of(row),
        "Namespace": row.namespace,
    }
    return {name: readable_stored(value, 1000) for name, value in found.items() if value}


def earlier_tries(storage: Storage, task_id: str) -> dict[str, str]:
    """The last few, the oldest first."""
    databases, now = storage.databases.values(), storage.now()
    found = [row for each in databases for row in each.run(queries.tries, task_id, MAX_TRIES - 1)]
    found.sort(key=lambda row: row.created_at, reverse=True)
    return {
        f"{back} tries back" if back > 1 else "Last try": (
            f"{moment(row.started_at or 0, now)} on {row.hostname}: {row.reason}"
        )
        for back, row in reversed(list(enumerate(found[: MAX_TRIES - 1], 1)))
    }


def epoch(seconds: float | None, now: int) -> str:
    with suppress(TypeError, ValueError, OverflowError):
        return moment(span(seconds), now) if seconds else ""
    return ""


def _start_label(row: StoredMessage) -> str:
    if row.state == State.REVOKED:  # A worker claims a task before it finds that it is revoked.
        return "Picked up"
    is_to_start_again = row.state in State.PENDING and row.state != State.RUNNING
    return "Last start" if is_to_start_again else "Started"


def _wait(row: StoredMessage) -> str:
    if not (row.started_at and row.queued_at) or row.started_at - row.queued_at < span(1):
        return ""
    return f", after {duration(row.started_at - row.queued_at)} in the queue"


def _tries(row: StoredMessage, message: Message | None, earlier: int) -> int:
    """The rows of earlier tries may have been pruned, but the message counts them too."""
    retries = message.headers.get("retries") if message else None
    has_started = row.started_at is not None and row.state != State.REVOKED
    return max(earlier, retries if type(retries) is int else 0) + has_started
