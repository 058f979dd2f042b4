"""Reading the signatures that a message carries: chain tails, callbacks and chord bodies."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Step: TypeAlias = Mapping[str, Any]

CHORD_UNLOCK = "celery.chord_unlock"

_PARTS = {"chain": ("tasks",), "group": ("tasks",), "chord": ("header", "body")}


def options_of(step: Step) -> Mapping[str, Any]:
    return step.get("options") or {}


def _walk(signatures: Any, *through: str) -> Iterator[tuple[Step, bool]]:
    """Each single task, and whether it is in a chord's header. Follows the options `through`."""
    unread = [(signatures, False)]
    seen: dict[int, object] = {}
    while unread:
        current, in_header = unread.pop()
        # All members of a chord's header hold the same body.
        if not current or isinstance(current, str) or id(current) in seen:
            continue
        seen[id(current)] = current
        if not isinstance(current, Mapping):
            unread += reversed([(signature, in_header) for signature in current])
            continue
        unread += [(options_of(current).get(option), in_header) for option in through]
        if parts := _PARTS.get(current.get("subtask_type") or ""):
            unread += [(current["kwargs"].get(p), in_header or p == "header") for p in parts[::-1]]
        else:
            yield current, in_header


def steps_in(signatures: Any) -> Iterator[Step]:
    """The single tasks in a signature or a list of them, without what is linked to those."""
    return (step for step, _ in _walk(signatures))


def up_to_outer_chords(signatures: Any) -> Iterator[tuple[Step, bool]]:
    """These tasks and those after them, each with whether a chord around them all awaits it."""
    for step, in_header in _walk(signatures, "chain", "link"):
        yield step, not in_header and bool(options_of(step).get("chord"))


def with_id(body: Step) -> Step:
    """Celery 5.4 gives a chord's body no id if it is a chain, and then cannot fail it."""
    if options_of(body).get("task_id") or not (steps := list(steps_in(body))):
        return body
    return {
        **body,
        "options": {**options_of(body), "task_id": options_of(steps[-1]).get("task_id")},
    }


def following(options: Mapping[str, Any]) -> list[Step]:
    """Every task that is to run after one with these options has succeeded."""
    later = ("chain", "link", "chord")
    signatures = list(map(options.get, later))
    return [step for step, _ in _walk(signatures, *later)] if any(signatures) else []


def following_call(name: str, args: Any, options: Mapping[str, Any]) -> list[Step]:
    """`following`, for the arguments of `send_task`."""
    return following({"chord": args[1]} if name == CHORD_UNLOCK else options)
