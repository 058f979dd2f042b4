"""Reading a cutoff as people give it."""

from contextlib import suppress
from datetime import datetime
from decimal import Decimal
from typing import TypeAlias

from django.utils.dateparse import parse_datetime

from celery_safeguards.utils.timestamps import SECOND, from_datetime

CutoffLike: TypeAlias = datetime | str | float | Decimal

#: Seconds by which a cutoff may be ahead of the database's clock, and count as now.
TOLERATED_SKEW = 5

_FORMS = "an aware datetime, an ISO 8601 string with an offset, or epoch seconds"
#: In the past, since a cutoff in the future is refused.
EXAMPLE = "2025-01-31T09:30:00Z"
#: A smaller number in a string is a date or a time of day, like 1530, and no moment in 1970.
_MIN_EPOCH_SECONDS = 10**8


class NaiveTime(ValueError):
    """It has no time zone."""


def instant_of(cutoff: CutoffLike, now: int) -> int:
    instant = parse(cutoff)
    if instant - now > TOLERATED_SKEW * SECOND:
        raise ValueError(
            f"The cutoff {cutoff!r} is {(instant - now) // SECOND:,} seconds ahead of the "
            "database's clock, and would silence the scope until then. "
            "Take cutoffs from celery_safeguards.now()."
        )
    return max(min(instant, now), 0)


def parse(cutoff: object) -> int:
    if isinstance(cutoff, datetime):
        if cutoff.utcoffset() is None:
            raise NaiveTime(
                f"The cutoff {cutoff.isoformat()} is naive: with no time zone it could be hours "
                f"off. Give {_FORMS}, like {EXAMPLE!r}."
            )
        return from_datetime(cutoff)
    if isinstance(cutoff, bool) or not isinstance(cutoff, str | int | float | Decimal):
        raise TypeError(f"A cutoff must be {_FORMS}, not {type(cutoff).__name__}.")
    text = str(cutoff).strip().upper().replace(" UTC", "Z")
    with suppress(ValueError, OverflowError):
        if not isinstance(cutoff, str) or float(text) >= _MIN_EPOCH_SECONDS:
            return round(float(text) * SECOND)
    moment = None
    with suppress(ValueError):
        moment = parse_datetime(text)
    if moment is None:
        raise ValueError(f"The cutoff {text[:50]!r} is not {_FORMS}, like {EXAMPLE!r}.")
    return parse(moment)
