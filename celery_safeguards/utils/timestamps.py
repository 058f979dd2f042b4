"""Times as stored: whole microseconds since 1970, which no time zone setting can shift."""

from datetime import datetime, timedelta, timezone

SECOND = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_MICROSECOND = timedelta(microseconds=1)


def to_datetime(instant: int) -> datetime:
    return _EPOCH + instant * _MICROSECOND


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def span(seconds: float) -> int:
    return round(seconds * SECOND)


#: Later than any cutoff: the stamp of a task that was sent while the clock could not be read.
END_OF_TIME = from_datetime(datetime(9999, 1, 1, tzinfo=timezone.utc))
