"""Counts, ages and times, as people read and type them."""

import re
import shlex
from datetime import timedelta

from celery_safeguards.revocation import cutoffs
from celery_safeguards.scopes import MAX_SCOPE_LENGTH
from celery_safeguards.utils.text import readable
from celery_safeguards.utils.timestamps import END_OF_TIME, SECOND, span, to_datetime

_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "m": 60, "s": 1}
_UNIT = "weeks?|days?|h(?:ou)?rs?|min(?:ute)?s?|sec(?:ond)?s?|[wdhms]"
_AMOUNT = rf"(\d+(?:\.\d+)?|\.\d+) *({_UNIT})"
MAX_DURATION = timedelta(days=36_500)
#: What `parse_time` takes.
TIME_EXAMPLES = f"'10m ago' or {cutoffs.EXAMPLE}"


class Ambiguous(ValueError):
    pass


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def quoted(name: str) -> str:
    """Not `repr`, whose escapes would make another name of a copied one."""
    return f"'{readable(name, MAX_SCOPE_LENGTH)}'"


def command(words: str, argument: str) -> str:
    """A command line to copy."""
    return f"`manage.py safeguards {words} {readable(shlex.quote(argument), 1000)}`"


def duration(microseconds: int) -> str:
    """The two largest units, as in `3h05m`: one word, which `parse_duration` reads back."""
    seconds = max(microseconds, 0) // SECOND
    for large, small in ("dh", "hm", "ms"):
        whole, rest = divmod(seconds, _UNITS[large])
        if whole:
            part = rest // _UNITS[small]
            return f"{whole}{large}{part:02}{small}" if part else f"{whole}{large}"
    return f"{seconds}s"


def parse_duration(typed: str) -> int:
    """In microseconds. A bare number is refused: 30 seconds for 30 days would delete too much."""
    text = typed.strip().lower()
    if text == "0":
        return 0
    if re.match(r"[\d.]+ *M(?![A-Za-z])", typed.strip()):
        raise Ambiguous(f"{typed[:50]!r} could mean minutes or months. Write it like 6m or 180d.")
    if len(text) > 100 or not re.fullmatch(f"(?:{_AMOUNT},? *)+", text):
        raise ValueError(
            f"{typed[:50]!r} is not a number with a unit, like 90s, 15m, 1h30m, 30d or '2 weeks'."
        )
    seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_AMOUNT, text))
    if seconds > MAX_DURATION.total_seconds():
        raise ValueError(f"{typed!r} is longer than {MAX_DURATION.days:,} days.")
    return span(seconds)


def parse_time(typed: str, now: int) -> int:
    """An instant, from "now", "10m ago", epoch seconds, a time with an offset, or a `moment`."""
    spelled = typed.partition(" (")[0].strip()
    text = spelled.lower()
    problem = "is not an age, an ISO 8601 time or epoch seconds"
    try:
        if text == "now":
            return now
        if text.endswith("ago"):
            return max(now - parse_duration(spelled[: -len("ago")].strip()), 0)
        return min(max(cutoffs.parse(text), 0), END_OF_TIME)
    except Ambiguous:
        raise
    except cutoffs.NaiveTime:
        problem = "has no time zone, so it could be hours off"
    except ValueError:
        pass
    raise ValueError(f"{quoted(typed[:50])} {problem}. Write it like {TIME_EXAMPLES}.")


def iso(instant: int) -> str:
    return to_datetime(min(max(instant, 0), END_OF_TIME)).isoformat()


def moment(instant: int, now: int) -> str:
    distance = (
        f"in {duration(instant - now)}" if instant > now else f"{duration(now - instant)} ago"
    )
    return f"{iso(instant)[:19].replace('T', ' ')} UTC ({distance})"
