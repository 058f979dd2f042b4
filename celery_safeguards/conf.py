"""The CELERY_SAFEGUARDS setting, read on first use."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from math import inf
from typing import Any, Literal, NamedTuple

from django.conf import settings as django_settings
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver
from kombu.utils.imports import symbol_by_name

from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import printable, suggest

SETTING = "CELERY_SAFEGUARDS"
MAX_TIME = timedelta(days=3650)
MAX_NAMESPACE_LENGTH = 100
DEFAULT_HOLD_AFTER = 600
#: Seconds before its ETA at which a held task is sent. The worker waits out the rest.
HOLD_LEAD = 2


@dataclass(frozen=True)
class Settings:
    requeue_delay: float = 30
    max_requeues: int = 10
    renamed: Mapping[str, str] = field(default_factory=dict)
    retired: frozenset[str] = frozenset()
    all_tasks: bool | Literal["warn"] = False
    relay_after: float = 10
    hold_after: float | Literal["auto"] | None = "auto"
    max_restarts: int = 3
    keep_for: float = timedelta(days=1).total_seconds()
    database: str = "default"
    namespace: str | None = None


class Problem(NamedTuple):
    check: str
    message: str


class _Invalid(Exception):
    check = "E003"


class _OutOfRange(_Invalid):
    check = "E004"


class _UnknownDatabase(_Invalid):
    check = "E005"


class _Contradiction(_Invalid):
    check = "E006"


def _number(value: object, wanted: str) -> float:
    if isinstance(value, bool):
        raise _Invalid(f"must be {wanted}")
    try:
        number = float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        raise _Invalid(f"must be {wanted}") from None
    if not number >= 0:
        raise _OutOfRange("must be zero or more")
    return number


def _seconds(value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    seconds = _number(value, "a number of seconds or a timedelta")
    if seconds > MAX_TIME.total_seconds():
        raise _OutOfRange(f"must be at most {MAX_TIME.days} days")
    return seconds


def _optional_seconds(value: object) -> float | None:
    return None if str(value).strip().lower() in ("", "none") else _seconds(value)


def _count(value: object) -> int:
    number = _number(value, "a whole number")
    if not number.is_integer():
        raise _Invalid("must be a whole number")
    return int(number)


def _all_tasks(value: object) -> bool | Literal["warn"]:
    match str(value).strip().lower():
        case "true" | "1" | "yes" | "on":
            return True
        case "false" | "0" | "no" | "off" | "":
            return False
        case "warn":
            return "warn"
    raise _Invalid('must be True, False or "warn"')


def _are_names(values: Iterable[object]) -> bool:
    return all(isinstance(name, str) and name for name in values)


def _retired(value: object) -> frozenset[str]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    if not isinstance(value, list | tuple | set | frozenset) or not _are_names(value):
        raise _Invalid("must be a list of task names")
    return frozenset(value)


def _renamed(value: object) -> dict[str, str]:
    """Each old name with the name that its renames end at."""
    if not isinstance(value, Mapping) or not _are_names([*value, *value.values()]):
        raise _Invalid("must be a dict from old task names to new ones")
    latest = {}
    for old in value:
        path = [old]
        while path[-1] in value:
            path.append(value[path[-1]])
            if path[-1] in path[:-1]:
                raise _Contradiction(f"must have no cycle ({' -> '.join(path)})")
        latest[old] = path[-1]
    return latest


def _database(value: object) -> str:
    if not isinstance(value, str):
        raise _Invalid("must be a database alias")
    if value not in django_settings.DATABASES:
        hint = suggest(value, django_settings.DATABASES)
        raise _UnknownDatabase(f"must be an alias in DATABASES ({hint})")
    return value


def _namespace(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str) or not value or printable(value, MAX_NAMESPACE_LENGTH) != value:
        raise _Invalid(f"must be text of 1 to {MAX_NAMESPACE_LENGTH} printable characters")
    return value


_PARSERS: dict[str, Callable[[object], Any]] = {
    "REQUEUE_DELAY": _seconds,
    "MAX_REQUEUES": _count,
    "RENAMED": _renamed,
    "RETIRED": _retired,
    "ALL_TASKS": _all_tasks,
    "RELAY_AFTER": _seconds,
    "HOLD_AFTER": _optional_seconds,
    "MAX_RESTARTS": _count,
    "KEEP_FOR": _seconds,
    "DATABASE": _database,
    "NAMESPACE": _namespace,
}


def parse() -> tuple[Settings, list[Problem]]:
    given = getattr(django_settings, SETTING, {})
    if not isinstance(given, Mapping):
        return Settings(), [Problem("E001", f"{SETTING} must be a dict, not {given!r}.")]
    values, problems = {}, []
    for key, value in given.items():
        if key not in _PARSERS:
            hint = suggest(str(key), _PARSERS)
            problems.append(Problem("E002", f"{SETTING} has no key {key!r}. {hint}"))
            continue
        try:
            values[key.lower()] = _PARSERS[key](value)
        except _Invalid as error:
            problems.append(Problem(error.check, f"{SETTING}[{key!r}] {error}, got {value!r}."))
    parsed = Settings(**values)
    if both := sorted(parsed.retired & parsed.renamed.keys()):
        message = f"{SETTING} has {', '.join(both)} in both RENAMED and RETIRED. Keep one."
        problems.append(Problem(_Contradiction.check, message))
    return parsed, problems


@cache
def settings() -> Settings:
    parsed, problems = parse()
    if problems:
        raise ImproperlyConfigured(
            " ".join(f"(celery_safeguards.{check}) {message}" for check, message in problems)
        )
    return parsed


def namespace(app: App) -> str:
    return settings().namespace or printable(app.main or "celery", MAX_NAMESPACE_LENGTH)


def unacked_key(app: App) -> str:
    """kombu's name for a Redis worker's record of its messages. Empty if it keeps none."""
    options = app.conf.broker_transport_options
    return str(options.get("unacked_key", "unacked")) if options.get("ack_emulation", True) else ""


def hold_after(app: App) -> float | None:
    if (given := settings().hold_after) != "auto":
        return given
    visibility_timeout = (app.conf.broker_transport_options or {}).get("visibility_timeout")
    return min(float(visibility_timeout or inf) / 2, DEFAULT_HOLD_AFTER)


def known_alias(alias: str | None) -> str:
    """The main database stands in for one that a header names, and this process lacks."""
    return alias if alias in django_settings.DATABASES else settings().database


def has_step(app: App) -> bool:
    """Whether the app's workers run `SafeguardsStep`, or a subclass of it."""
    steps = map(symbol_by_name, app.steps["consumer"])
    return any(base.__name__ == "SafeguardsStep" for step in steps for base in step.__mro__)


@receiver(setting_changed)
def _forget(setting: str, **_: object) -> None:
    if setting == SETTING:
        settings.cache_clear()
