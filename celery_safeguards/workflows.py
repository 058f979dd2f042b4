"""Reading the signatures that a message carries: chain tails, callbacks and chord bodies."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Step: TypeAlias = Mapping[str, Any]

CHORD_UNLOCK = "celery.chord_unlock"

_PARTS = {"chain": ("tasks",), "group": ("tasks",), "chord": ("header", "body")}


def steps_in(signatures: Any, *, headers: bool = True) -> Iterator[Step]:
    """The single tasks in a signature or a list of them, without what is linked to those."""
    if not signatures:
        return
    if not isinstance(signatures, Mapping):
        for signature in signatures:
            yield from steps_in(signature, headers=headers)
    elif parts := _PARTS.get(signatures.get("subtask_type") or ""):
        for part in parts:
            if headers or part != "header":
                yield from steps_in(signatures["kwargs"].get(part), headers=headers)
    else:
        yield signatures


def options_of(step: Step) -> Mapping[str, Any]:
    return step.get("options") or {}


def following(options: Mapping[str, Any]) -> list[Step]:
    """Every task that is to run after one with these options has succeeded."""
    found: list[Step] = []
    seen = set()
    unread = [options]
    while unread:
        current = unread.pop()
        for key in ("chain", "link", "chord"):
            # All members of a chord's header hold the same body.
            if (signatures := current.get(key)) and id(signatures) not in seen:
                seen.add(id(signatures))
                steps = list(steps_in(signatures))
                found += steps
                unread += map(options_of, steps)
                if isinstance(signatures, Mapping):
                    unread.append(options_of(signatures))
    return found


def following_call(name: str, args: Any, options: Mapping[str, Any]) -> list[Step]:
    """`following`, for the arguments of `send_task`."""
    return following({"chord": args[1]} if name == CHORD_UNLOCK else options)
