"""Our one message header, and what it says about a task."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from celery_safeguards.instants import END_OF_TIME

HEADER = "safeguards"
VERSION = 1

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_BARE = _encode({"v": VERSION})


@dataclass(slots=True)
class Marks:
    #: The task's scopes; None if its producer did not know them.
    scopes: list[str] | None = None
    #: When it was created, on the database's clock.
    stamp: int | None = None
    #: The scopes for which it counts as created at another time.
    inherited: dict[str, int] | None = None
    #: Where the later steps of its workflow go, by task name.
    routes: dict[str, dict[str, Any]] | None = None
    #: For `once=True`: what all copies of the message share, and what tells them apart.
    once: int | None = None
    copy: int | None = None
    #: The cutoff in the key of its celery-singleton or celery-once lock.
    era: int | None = None
    #: The row in which it was last parked, and when it first was.
    row: int | None = None
    kept_at: int | None = None
    #: Its patience: when that began, and how much is spent.
    patient_since: int | None = None
    requeues: int | None = None
    #: How often it missed a live worker that could have run it.
    misses: int | None = None
    #: The count of its positional arguments and the names of the others, as JSON.
    shape: str | None = None
    #: What a later release wrote, to be passed on unchanged.
    unknown: dict[str, Any] = field(default_factory=dict)

    def stamp_for(self, scope: str) -> int | None:
        return self.inherited.get(scope, self.stamp) if self.inherited else self.stamp

    def inherit(self, scope: str, stamp: int) -> None:
        self.inherited = {**(self.inherited or {}), scope: stamp}

    def renew_patience(self) -> None:
        self.patient_since = self.requeues = None

    def dump(self) -> str:
        if _all_but_stamp(self) == _UNSET:  # Most tasks. This is quicker than the encoder.
            return _BARE if self.stamp is None else f'{{"v":{VERSION},"stamp":{self.stamp}}}'
        fields = {"v": VERSION, **self.unknown}
        for name in _VALID:
            if (value := getattr(self, name)) is not None:
                fields[name] = value
        return _encode(fields)

    @classmethod
    def load(cls, header: object) -> "Marks":
        """Read a header that anyone may have written: what makes no sense is left out."""
        marks = cls()
        if header == _BARE:
            return marks
        try:
            fields = json.loads(header) if isinstance(header, str) else None
        except (ValueError, RecursionError):
            return marks
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if name in _VALID:
                if _VALID[name](value):
                    setattr(marks, name, value)
            elif (name, value) != ("v", VERSION):
                marks.unknown[name] = value
        return marks


def _is_id(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**63


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31 - 1


def _is_instant(value: object) -> bool:
    return type(value) is int and 0 <= value <= END_OF_TIME


_VALID: dict[str, Callable[[Any], bool]] = {
    "scopes": lambda value: type(value) is list and all(type(item) is str for item in value),
    "stamp": _is_instant,
    "inherited": lambda value: type(value) is dict and all(map(_is_instant, value.values())),
    "routes": lambda value: type(value) is dict and all(type(v) is dict for v in value.values()),
    "once": _is_id,
    "copy": _is_id,
    "era": _is_instant,
    "row": _is_id,
    "kept_at": _is_instant,
    "patient_since": _is_instant,
    "requeues": _is_count,
    "misses": _is_count,
    "shape": lambda value: type(value) is str,
}
_all_but_stamp = attrgetter("unknown", *(name for name in _VALID if name != "stamp"))
_UNSET = _all_but_stamp(Marks())
