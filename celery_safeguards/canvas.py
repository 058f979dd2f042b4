"""Reading the signatures that a message carries: chain tails, callbacks and chord bodies."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

Step: TypeAlias = Mapping[str, Any]

CHORD_UNLOCK = "celery.chord_unlock"
#: Tasks of Celery's own, which call another task's function for each item.
MAPS = frozenset({"celery.map", "celery.starmap", "celery.chunks"})

_ON_SUCCESS = ("chain", "link", "chord")
_PARTS = {"chain": ("tasks",), "group": ("tasks",), "chord": ("header", "body")}


def options_of(step: Step) -> Mapping[str, Any]:
    return step.get("options") or {}


def name_of_work(step: Step) -> str:
    """The task whose function a step runs."""
    mapped = (step.get("kwargs") or {}).get("task") if step["task"] in MAPS else None
    return str((mapped if isinstance(mapped, Mapping) else step).get("task"))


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


def following(options: Mapping[str, Any], links: Sequence[str] = _ON_SUCCESS) -> list[Step]:
    """Every task that is to run after one with these options has succeeded."""
    signatures = list(map(options.get, links))
    return [step for step, _ in _walk(signatures, *links)] if any(signatures) else []


def following_call(name: str, args: Any, options: Mapping[str, Any]) -> list[Step]:
    """`following`, for the arguments of `send_task`."""
    return following({"chord": args[1]} if name == CHORD_UNLOCK else options)


def errbacks(options: Mapping[str, Any], steps: Sequence[Step]) -> list[Step]:
    """Every task that a failure could set off, of a call or of one of its later steps."""
    linked = [options.get("link_error"), *(options_of(step).get("link_error") for step in steps)]
    return following({"link_error": linked}, (*_ON_SUCCESS, "link_error")) if any(linked) else []
