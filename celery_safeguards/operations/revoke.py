"""`revoke`, for a person: times as they are typed, and what came of it in words."""

from datetime import datetime

from celery_safeguards.db import revocations
from celery_safeguards.db.revocations import FOREVER
from celery_safeguards.operations import history
from celery_safeguards.operations.formatting import iso, parse_duration
from celery_safeguards.operations.scopes import checked, covered, describe_coverage
from celery_safeguards.operations.storage import OperationError, Storage
from celery_safeguards.revocation import revoking
from celery_safeguards.revocation.cutoffs import instant_of
from celery_safeguards.utils.timestamps import from_datetime, to_datetime


def checked_cutoff(storage: Storage, scopes: list[str], before: str) -> datetime:
    """Refuses what `revoke` would. `before` is empty, "now", "10m ago" or a time with an offset."""
    checked(scopes)
    text, now = before.strip().lower(), storage.now()
    try:
        if text in ("", "now"):
            return to_datetime(now)
        if text.endswith("ago"):
            return to_datetime(max(now - parse_duration(text.removesuffix("ago")), 0))
        return to_datetime(instant_of(before, now))
    except ValueError as error:
        raise OperationError(str(error)) from None


def revoke_scopes(
    storage: Storage,
    scopes: list[str],
    cutoff: datetime,
    everything: bool,
    forever: bool = False,
    *,
    dry_run: bool = False,
) -> list[str]:
    """Returns a sentence for each scope."""
    scopes, asked = checked(scopes), from_datetime(cutoff)
    # Before the revocation, after which the count falls at once.
    counts = {s: covered(storage, s, None if forever else asked, everything) for s in scopes}
    if not dry_run:
        revoking.revoke_before(scopes, cutoff, covers_unstamped=everything, forever=forever)
        detail = "forever" if forever else f"up to {iso(asked)}"
        history.record_scopes(storage, "revoke", scopes, detail)
    recorded = storage.main.run(revocations.cutoffs, storage.namespace, scopes)
    sentences = []
    for scope in scopes:
        kept = recorded[scope].instant if scope in recorded and not forever else asked
        if kept == FOREVER:
            sentences.append(f"Scope {scope!r} stays revoked forever, until it is unrevoked.")
        elif kept > asked:
            sentences.append(
                f"Scope {scope!r} keeps its later cutoff, {iso(kept)}: a cutoff only moves forward."
            )
        else:
            effect = describe_cutoff(asked, everything, forever, counts[scope])
            verb = "Would revoke" if dry_run else "Revoked"
            sentences.append(f"{verb} scope {scope!r}: {effect}")
    return sentences


def describe_cutoff(
    cutoff: int, everything: bool, forever: bool = False, count: int | None = None
) -> str:
    """`count` is what `covered` gives."""
    if forever:
        text = "all of its tasks will be skipped, later ones too, until it is unrevoked."
    else:
        undated = ", and those whose time of creation is not known," if everything else ""
        text = f"its tasks created before {iso(cutoff)}{undated} will be skipped. Later ones run."
    return text if count is None else f"{text} {describe_coverage(count)}"
