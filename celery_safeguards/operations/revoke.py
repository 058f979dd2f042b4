"""`revoke`, for a person: times as they are typed, and what came of it in words."""

from datetime import datetime

from celery_safeguards.db import revocations
from celery_safeguards.operations.formatting import iso, parse_duration
from celery_safeguards.operations.storage import OperationError, Storage
from celery_safeguards.revocation import revoking
from celery_safeguards.revocation.cutoffs import instant_of
from celery_safeguards.scopes import validated
from celery_safeguards.utils.timestamps import from_datetime, to_datetime


def checked_cutoff(storage: Storage, scopes: list[str], before: str) -> datetime:
    """Refuses what `revoke` would. `before` is empty, "now", "10m ago" or a time with an offset."""
    text, now = before.strip().lower(), storage.now()
    try:
        for scope in scopes:
            validated(scope)
        if text in ("", "now"):
            return to_datetime(now)
        if text.endswith("ago"):
            return to_datetime(max(now - parse_duration(text.removesuffix("ago")), 0))
        return to_datetime(instant_of(before, now))
    except ValueError as error:
        raise OperationError(str(error)) from None


def revoke_scopes(
    storage: Storage, scopes: list[str], cutoff: datetime, everything: bool
) -> list[str]:
    """Returns a sentence for each scope."""
    asked = from_datetime(revoking.revoke_before(scopes, cutoff, covers_unstamped=everything))
    recorded = storage.main.run(revocations.cutoffs, storage.namespace, scopes)
    sentences = []
    for scope in dict.fromkeys(scopes):
        if scope in recorded and recorded[scope].instant > asked:
            sentences.append(
                f"Scope {scope!r} keeps its later cutoff, {iso(recorded[scope].instant)}: "
                "a cutoff only moves forward."
            )
        else:
            sentences.append(f"Revoked scope {scope!r}: {describe_cutoff(asked, everything)}")
    return sentences


def describe_cutoff(cutoff: int, everything: bool) -> str:
    unstamped = ", and those with no stamp," if everything else ""
    return f"its tasks created before {iso(cutoff)}{unstamped} will be skipped. Later ones run."
