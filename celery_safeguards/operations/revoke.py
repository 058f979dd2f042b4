"""`revoke`, for a person: times as they are typed, and what came of it in words."""

from datetime import datetime

from celery_safeguards.db import revocations
from celery_safeguards.db.revocations import FOREVER
from celery_safeguards.operations import history
from celery_safeguards.operations.formatting import TIME_EXAMPLES, duration, iso, parse_time, quoted
from celery_safeguards.operations.scopes import checked, covered, describe_coverage
from celery_safeguards.operations.storage import OperationError, Storage
from celery_safeguards.revocation import revoking
from celery_safeguards.revocation.cutoffs import TOLERATED_SKEW
from celery_safeguards.utils.timestamps import from_datetime, span, to_datetime


def checked_cutoff(storage: Storage, scopes: list[str], before: str) -> datetime:
    """Refuses what `revoke` would. `before` is empty, "now", "10m ago" or a time with an offset."""
    checked(scopes)
    now = storage.now()
    try:
        instant = parse_time(before.strip() or "now", now)
    except ValueError as error:
        raise OperationError(str(error)) from None
    if instant - now > span(TOLERATED_SKEW):
        raise OperationError(
            f"{quoted(before[:50])} is {duration(instant - now)} ahead of the database's clock. "
            f"Give a time in the past, like {TIME_EXAMPLES}, or revoke the scope forever."
        )
    return to_datetime(min(instant, now))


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
        detail = history.extent(FOREVER if forever else asked)
        history.record_scopes(storage, "revoke", scopes, detail)
    found = storage.main.run(revocations.cutoffs, storage.namespace, scopes)
    # One from before the clock was set back is replaced, though it is later.
    recorded = {scope: each.instant for scope, each in found.items() if each.clock is None}
    sentences = []
    for scope in scopes:
        kept = asked if forever else recorded.get(scope, asked)
        if kept == FOREVER:
            sentences.append(f"Scope {quoted(scope)} stays revoked forever, until it is unrevoked.")
        elif kept > asked:
            sentences.append(
                f"Scope {quoted(scope)} keeps its later cutoff, {iso(kept)}: "
                "a cutoff only moves forward."
            )
        else:
            effect = describe_cutoff(asked, everything, forever, counts[scope])
            verb = "Would revoke" if dry_run else "Revoked"
            sentences.append(f"{verb} scope {quoted(scope)}: {effect}")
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
