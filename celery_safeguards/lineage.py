"""What a new message takes over from the running task that sends it: stamps and routes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any
from weakref import WeakKeyDictionary

from celery import Celery

from celery_safeguards import canvas, running
from celery_safeguards.canvas import Step
from celery_safeguards.message import HEADER, Header, dump_declaration, load_declaration
from celery_safeguards.policy import find_task, scopes_of
from celery_safeguards.running import Origin
from celery_safeguards.scopes import ANY_SCOPE, Scopes
from celery_safeguards.utils.calls import raise_if_interrupt

#: The id of the task that is inside `self.replace()`.
replacing: ContextVar[str | None] = ContextVar("replacing", default=None)

_chord_bodies: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
_SENDERS_OF_STEPS = (canvas.CHORD_UNLOCK, "celery.chunks")
_ROUTING = ("queue", "exchange", "routing_key")


class Kin(Enum):
    CHILD = auto()
    #: These two raise, which rolls the task's own transaction back.
    RETRY = auto()
    REPLACEMENT = auto()
    #: The next step of a workflow, sent once the task's body has returned.
    STEP = auto()


def trace(name: str, options: Mapping[str, Any], in_atomic: bool) -> tuple[Origin | None, Kin]:
    task = running.task()
    if task is None:
        # The main process retries a task whose pool process died.
        if options.get("retries") and (header := (options.get("headers") or {}).get(HEADER)):
            return Origin(Header.load(header)), Kin.RETRY
        return None, Kin.CHILD
    request = task.request
    origin = running.origin_of(request)
    if replacing.get() == request.id:
        return origin, Kin.REPLACEMENT
    if options.get("task_id") == request.id:
        return origin, Kin.RETRY
    if in_atomic or running.is_inline(request):  # `apply()` has no stamp for its steps to keep.
        return origin, Kin.CHILD
    is_step = task.name in _SENDERS_OF_STEPS or _is_step(request, name, options)
    return origin, Kin.STEP if is_step else Kin.CHILD


def _is_step(request: Any, name: str, options: Mapping[str, Any]) -> bool:
    if options.get("parent_id") == request.id:
        return True
    # A chord's body, or its errback. By name only if need be: the task may call that one too.
    if request not in _chord_bodies:
        _chord_bodies[request] = {
            canvas.options_of(step).get("task_id") or step["task"]
            for step in canvas.steps_in(request.chord)
        }
    return not _chord_bodies[request].isdisjoint(
        (name, options.get("task_id"), options.get("parent_id"))
    )


def scopes_of_call(
    rules: Scopes, args: Any, kwargs: Any, origin: Origin | None, kin: Kin
) -> list[str] | None:
    try:
        return rules.of(args, kwargs)
    except Exception as error:
        raise_if_interrupt(error)
        # Celery would drop the retry without a word, or fail the step before this one.
        if origin and kin in (Kin.RETRY, Kin.STEP):
            return origin.header.scopes if kin is Kin.RETRY else None
        raise


def added_by_replacement(steps: Sequence[Step]) -> list[Step]:
    """The steps that were not already to follow the running task."""

    def identity(step: Step) -> tuple[str, str | None]:
        return step["task"], canvas.options_of(step).get("task_id")

    request = running.task().request
    options = {"chain": request.chain, "link": request.callbacks, "chord": request.chord}
    tail = canvas.following(options)
    known = set(map(identity, tail + canvas.errbacks({"link_error": request.errbacks}, tail)))
    return [step for step in steps if identity(step) not in known]


def inherit_stamps(header: Header, origin: Origin, kin: Kin, may_gain_scopes: bool) -> None:
    """`may_gain_scopes`: it has later steps, or only the worker will know its scopes."""
    if kin is not Kin.CHILD:
        header.stamp = origin.header.stamp
    if kin is Kin.STEP:
        header.inherited = origin.header.inherited
        return
    stamps = origin.stamps()
    if not may_gain_scopes:
        stamps = {scope: stamps[scope] for scope in header.scopes or () if scope in stamps}
    header.inherited = stamps or None


def scoped(app: Celery, steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if scopes_of(find_task(app, canvas.name_of_work(step)))]


def may_be_scoped(app: Celery, steps: Sequence[Step]) -> bool:
    tasks = [find_task(app, name) for name in set(map(canvas.name_of_work, steps))]
    return any(task is None or scopes_of(task) for task in tasks)


def later_scopes(app: Celery, steps: Sequence[Step]) -> set[str]:
    """The scopes of the steps that will inherit a call's stamp."""
    return {scope for step in steps for scope in _scopes_of_step(app, step)}


def _scopes_of_step(app: Celery, step: Step) -> Sequence[str]:
    task = find_task(app, canvas.name_of_work(step))
    if (rules := scopes_of(task)) is None:
        return [ANY_SCOPE] if task is None else []
    if step["task"] in canvas.MAPS:
        return [ANY_SCOPE]
    scopes = rules.of if step.get("immutable") else rules.after_result
    try:
        return scopes(step["args"], step["kwargs"])
    except Exception as error:
        raise_if_interrupt(error)
        return [ANY_SCOPE]  # The canvas around it may add arguments.


def routes_for(
    app: Celery, steps: Sequence[Step], origin: Origin | None
) -> dict[str, dict[str, Any]] | None:
    """Where this release sends each later step, for a worker that has never heard of it."""
    earlier = (origin and origin.header.routes) or {}
    routes = {}
    for name, step in {step["task"]: step for step in steps}.items():
        task = find_task(app, name)
        if task is None and name in earlier:
            routes[name] = earlier[name]
        elif route := _route(app, task, step):
            routes[name] = route
    return routes or None


def _route(app: Celery, task: Any, step: Step) -> dict[str, Any] | None:
    options = {key: value for key in _ROUTING if (value := getattr(task, key, None))}
    try:
        routed = app.amqp.router.route(options, step["task"], step["args"], step["kwargs"], task)
    except Exception as error:
        raise_if_interrupt(error)
        return None  # A router may need the previous step's result.
    route = {key: getattr(routed[key], "name", routed[key]) for key in _ROUTING if routed.get(key)}
    if task is None and route == {"queue": app.conf.task_default_queue}:
        return None  # We know no more than the worker will.
    if "queue" in route:
        route["queue"] = dump_declaration(routed["queue"])
    return route


def follow_route(name: str, options: dict[str, Any], origin: Origin) -> None:
    """Send a step that this release does not know where the release that made it would have."""
    route = (origin.header.routes or {}).get(name)
    if not route or any(options.get(key) for key in _ROUTING):
        return
    with suppress(Exception):  # A header that makes no sense leaves the routing to Celery.
        chosen = {key: str(route[key]) for key in _ROUTING if key in route}
        if "queue" in chosen:
            chosen["queue"] = load_declaration(chosen["queue"])
        options.update(chosen)
