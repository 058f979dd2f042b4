"""Who replayed, discarded, revoked or paused what, and when. Calls from code leave no entry."""

from collections.abc import Iterable, Sequence

from django.db.models import QuerySet

from celery_safeguards.db import history
from celery_safeguards.db.history import ON_SCOPES, ON_TASKS
from celery_safeguards.db.revocations import FOREVER
from celery_safeguards.db.scope_index import key
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import HistoryEntry, Pause, StoredMessage
from celery_safeguards.operations.formatting import iso, moment
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.text import printable, readable_stored

MAX_ENTRIES = 20
PAST_TENSE = {
    "replay": "Replayed",
    "discard": "Discarded",
    "revoke": "Revoked",
    "unrevoke": "Unrevoked",
    "pause": "Paused",
    "resume": "Resumed",
}


def record_tasks(storage: Storage, action: str, rows: Iterable[StoredMessage]) -> None:
    if entries := [(row.namespace, row.task_id, row.task) for row in rows]:
        storage.main.run(history.add, action, storage.actor, entries)


def record_scopes(storage: Storage, action: str, scopes: Iterable[str], detail: str = "") -> None:
    if entries := [(storage.namespace, scope, detail) for scope in scopes]:
        storage.main.run(history.add, action, storage.actor, entries)


def of_task(
    storage: Storage, task_id: str, namespace: str | None = None, limit: int = MAX_ENTRIES
) -> list[HistoryEntry]:
    """The latest first, as in the others. The namespace is by default this app's."""
    subject_key = key(namespace or storage.namespace, printable(task_id))
    return _latest(storage, limit, subject_key=subject_key, action__in=ON_TASKS)


def of_scope(
    storage: Storage, scope: str, namespace: str | None = None, limit: int = MAX_ENTRIES
) -> list[HistoryEntry]:
    subject_key = key(namespace or storage.namespace, scope)
    return _latest(storage, limit, subject_key=subject_key, action__in=ON_SCOPES)


def recent(
    storage: Storage,
    limit: int = MAX_ENTRIES,
    *,
    actions: Sequence[str] = tuple(PAST_TENSE),
    before_id: int | None = None,
) -> list[HistoryEntry]:
    """Of this app. For the next page, `before_id` is the id of the last entry of this one."""
    page = {} if before_id is None else {"id__lt": before_id}
    return _latest(storage, limit, namespace=storage.namespace, action__in=actions, **page)


def behind_cutoff(
    storage: Storage, scope: str, instant: int, namespace: str | None = None
) -> HistoryEntry | None:
    """Who set this very cutoff, unless code did."""
    for entry in of_scope(storage, scope, namespace):
        if entry.action == "unrevoke":
            break
        if (entry.action, entry.detail) == ("revoke", extent(instant)):
            return entry
    return None


def behind_pause(storage: Storage, pause: Pause) -> HistoryEntry | None:
    """Who made this very pause, unless code did."""
    found = of_scope(storage, pause.scope, pause.namespace)
    return next((e for e in found if e.action == "pause" and e.made_at >= pause.made_at), None)


def extent(cutoff: int) -> str:
    """The `detail` of a revocation."""
    return "forever" if cutoff == FOREVER else f"up to {iso(cutoff)}"


def by_whom(entry: HistoryEntry, now: int) -> str:
    return f"by {readable_stored(entry.actor)} at {moment(entry.made_at, now)}"


def describe(entry: HistoryEntry, now: int) -> str:
    """A sentence for the page of its task or scope."""
    detail = f" {entry.detail}" if entry.detail and entry.action in ON_SCOPES else ""
    return f"{PAST_TENSE.get(entry.action, entry.action)}{detail} {by_whom(entry, now)}."


def as_json(entry: HistoryEntry) -> dict[str, str]:
    names = ("action", "actor", "detail")
    return {**{name: getattr(entry, name) for name in names}, "at": iso(entry.made_at)}


def entries(connection: Connection) -> QuerySet[HistoryEntry]:
    return HistoryEntry.objects.using(connection.alias)


def _latest(storage: Storage, limit: int, **filters: object) -> list[HistoryEntry]:
    return storage.main.run(
        lambda connection: list(entries(connection).filter(**filters).order_by("-id")[:limit])
    )
