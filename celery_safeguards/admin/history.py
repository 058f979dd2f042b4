"""Who did what and when, as the rows of a table."""

from collections.abc import Iterable

from celery_safeguards.admin.base import BaseAdmin
from celery_safeguards.db.history import ON_SCOPES
from celery_safeguards.models import HistoryEntry
from celery_safeguards.operations.formatting import moment
from celery_safeguards.operations.history import PAST_TENSE


def history_rows(
    pages: BaseAdmin, entries: Iterable[HistoryEntry], now: int
) -> list[dict[str, object]]:
    return [
        {
            "entry": entry,
            "done": PAST_TENSE.get(entry.action, entry.action),
            "when": moment(entry.made_at, now),
            "is_scope": entry.action in ON_SCOPES,
            "url": pages.url("storedmessage_scope", scope=entry.subject)
            if entry.action in ON_SCOPES
            else pages.url("storedmessage_task", id=entry.subject),
        }
        for entry in entries
    ]
