"""The workflow that a message carries: reading its later steps, and ending them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from celery import states
from celery.app.task import Context
from celery.exceptions import ChordError

from celery_safeguards.policy import backend_of, find_task, stores_errors
from celery_safeguards.utils.protocols import App, Args, Backend, Request, Step

#: Makes one call of the result backend, and sees to its errors.
BackendCaller: TypeAlias = Callable[[Callable[[], object]], object]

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


def _walk(signatures: object, *through: str) -> Iterator[tuple[Step, bool]]:
    """Each single task, and whether it is in a chord's header. Follows the options `through`."""
    unread: list[tuple[Any, bool]] = [(signatures, False)]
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


def steps_in(signatures: object) -> Iterator[Step]:
    """The single tasks in a signature or a list of them, without what is linked to those."""
    return (step for step, _ in _walk(signatures))


def _up_to_outer_chords(signatures: object) -> Iterator[tuple[Step, bool]]:
    """These tasks and those after them, each with whether a chord around them all awaits it."""
    for step, in_header in _walk(signatures, "chain", "link"):
        yield step, not in_header and bool(options_of(step).get("chord"))


def _with_id(body: Step) -> Step:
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


def following_call(name: str, args: Args | None, options: Mapping[str, Any]) -> list[Step]:
    """`following`, for the arguments of `send_task`."""
    return following({"chord": args[1]} if name == CHORD_UNLOCK and args else options)


def errbacks(options: Mapping[str, Any], steps: Sequence[Step]) -> list[Step]:
    """Every task that a failure could set off, of a call or of one of its later steps."""
    linked = [options.get("link_error"), *(options_of(step).get("link_error") for step in steps)]
    return following({"link_error": linked}, (*_ON_SUCCESS, "link_error")) if any(linked) else []


class Member(NamedTuple):
    """A task that owes a chord an answer."""

    task_id: str
    group: str
    body: Step


def _members_in(signatures: object) -> list[Member]:
    found = [options_of(step) for step, is_member in _up_to_outer_chords(signatures) if is_member]
    return [
        Member(each.get("task_id", ""), each["group_id"], each["chord"])
        for each in found
        if "group_id" in each
    ]


def members_of(request: Request) -> list[Member]:
    """Among this task and its later steps."""
    own = [Member(request.id, request.get("group"), request.chord)] if request.chord else []
    return own + _members_in([request.chain, request.callbacks])


def awaiting_chords(request: Request) -> dict[str, Step]:
    """By the id of its header, the body of each chord that waits for this task, however far out."""
    found: dict[str, Step] = {}
    unread = members_of(request)
    for _, group, body in unread:  # The list grows.
        if group not in found:
            found[group] = body
            unread += _members_in(body)
    return found


def later_steps(request: Request) -> list[Step]:
    """Those that this task will set off, short of the body of a chord around it."""
    return [step for step, _ in _up_to_outer_chords([request.chain, request.callbacks])]


def fail_chord(app: App, body: Step, error: Exception) -> None:
    """As Celery does once a member has failed: the body's results, and then its errbacks."""
    _end_steps(app, lambda call: call(), {None}, body, error, states.FAILURE)
    try:
        raise error
    except Exception:
        app.backend.chord_error_from_stack(app.signature(_with_id(body)), error)


def end_workflow(
    app: App, request: Request, error: Exception, state: str, call: BackendCaller
) -> None:
    """End what was to follow a task that will not run, and answer each chord that awaits it."""
    tail = [request.chain, request.callbacks]
    if request.task == CHORD_UNLOCK and request.args:
        tail.append(request.args[1])
    end_steps = partial(_end_steps, app, call, {request.id, None})
    members = [*([request] if request.chord else []), *end_steps(tail, error, state)]
    answers = [(member, state, error) for member in members]
    # The list grows: the body of one chord may be a member of the next.
    for member, _, _ in answers:
        failure = ChordError(f"Dependency {member.id} raised {error!r}")
        bodies = end_steps(member.chord, failure, states.FAILURE)
        answers += [(body, states.FAILURE, failure) for body in bodies]
    # Once its whole header has answered, a chord calls the errbacks of its body.
    for answer in answers:
        call(partial(_answer_chord, app, *answer))


def _answer_chord(app: App, member: Request, state: str, error: Exception) -> None:
    member = Context(vars(member), chord=_with_id(member.chord or {}))
    backend_of(app, member.task).on_chord_part_return(member, state, error)


def _end_steps(
    app: App,
    call: BackendCaller,
    ended: set[str | None],
    signatures: object,
    error: Exception,
    state: str,
) -> list[Request]:
    """Store the results of steps that will not run. Returns those that owe a chord an answer."""
    members = []
    for step, is_member in _up_to_outer_chords(signatures):
        options = options_of(step)
        request = Context(
            options, task=step["task"], id=options.get("task_id"), group=options.get("group_id")
        )
        if request.id in ended:
            continue
        ended.add(request.id)
        backend = backend_of(app, request.task)
        if is_member:
            if call(partial(_has_answered, backend, request.id)):
                continue  # Another task before it has failed too, and has answered for it.
            members.append(request)
        if stores_errors(find_task(app, request.task), request):
            call(partial(backend.store_result, request.id, error, state, request=request))
    return members


def _has_answered(backend: Backend, task_id: str) -> bool:
    """Celery's own `revoke` stores a result for a step that has not been sent, and no more."""
    meta = backend.get_task_meta(task_id, cache=False)
    is_by_id = meta["status"] == states.REVOKED and str(meta["result"]) == "revoked"
    return meta["status"] in states.READY_STATES and not is_by_id
