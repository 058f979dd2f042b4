"""What a new message inherits from the running task that sends it: stamps and routes."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TypeAlias
from weakref import WeakKeyDictionary

from celery_safeguards import canvas
from celery_safeguards.compat.celery import current_task, current_worker_task, outermost_request
from celery_safeguards.message import HEADER, Header, dump_declaration, load_declaration
from celery_safeguards.policy import find_task, scopes_of
from celery_safeguards.scopes import ANY_SCOPE, Scopes, within_limits
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.protocols import App, Args, Kwargs, Options, Request, Step, Task

#: The queue, exchange and routing key of a step, as far as they are set.
Route: TypeAlias = dict[str, object]

#: The id of the task that is inside `self.replace()`.
replacing: ContextVar[str | None] = ContextVar("replacing", default=None)
#: The `parent_id` of the workflow that is being sent. A chain does not give it to its first task.
workflows_parent: ContextVar[object] = ContextVar("workflows_parent", default=None)
#: The request whose errbacks are being called, and the task that was current before them.
failed: ContextVar[tuple[Request, Task | None] | None] = ContextVar("failed", default=None)

_SENDERS_OF_STEPS = (canvas.CHORD_UNLOCK, "celery.chunks")
_ROUTING = ("queue", "exchange", "routing_key")


@dataclass(slots=True)
class Parent:
    """A running task, as the sender of further work."""

    header: Header
    #: The cutoffs that this task set itself. What it sends afterwards outlives them.
    own_cutoffs: dict[str, int] = field(default_factory=dict)
    #: The ids, or else the names, of the steps of its chord's body, once they have been read.
    chord_body: set[str] | None = None

    def stamps(self) -> dict[str, int]:
        """For each scope that it has or carries, when its further work counts as created."""
        scopes = [*(self.header.scopes or ()), *(self.header.inherited or ())]
        return {
            scope: max(stamp, self.own_cutoffs.get(scope, 0))
            for scope in scopes
            if (stamp := self.header.stamp_for(scope)) is not None
        }


class Relation(Enum):
    """What a new message is to the task that sends it."""

    CHILD = auto()
    #: These two raise, which rolls the task's own transaction back.
    RETRY = auto()
    REPLACEMENT = auto()
    #: The next step of a workflow, sent once the task's body has returned.
    STEP = auto()


# Not on the request, which users log and serialize.
_parents: WeakKeyDictionary[Request, Parent] = WeakKeyDictionary()


def in_worker() -> bool:
    task = current_worker_task()
    return task is not None and not task.request.is_eager


def header_of(request: Request) -> str | None:
    # Sentry's own header replaces `request.headers`, and eager tasks have nothing else.
    return getattr(request, HEADER, None) or (request.headers or {}).get(HEADER)


def is_inline(request: Request) -> bool:
    """Whether it came from `apply()`, and so has no message and no stamp."""
    return bool(request.is_eager) and header_of(request) is None


def as_parent(request: Request) -> Parent:
    if is_inline(request):  # It is a part of the task that applied it.
        request = outermost_request() or request
    if (parent := _parents.get(request)) is None:
        parent = _parents[request] = Parent(Header.load(header_of(request)))
    return parent


def trace(name: str, options: Kwargs, in_atomic: bool) -> tuple[Parent | None, Relation]:
    """Which task is sending this call, if any, and as what."""
    # An errback may be sent where no task runs, as after a time limit or a worker's death.
    ended, caller = failed.get() or (None, None)
    if ended and header_of(ended) and current_task() is caller and not in_atomic:
        return as_parent(ended), Relation.STEP
    task = current_worker_task()
    if task is None:
        # The main process retries a task whose pool process died.
        if options.get("retries") and (text := (options.get("headers") or {}).get(HEADER)):
            return Parent(Header.load(text)), Relation.RETRY
        return None, Relation.CHILD
    request = task.request
    parent = as_parent(request)
    if replacing.get() == request.id:
        return parent, Relation.REPLACEMENT
    if options.get("task_id") == request.id:
        return parent, Relation.RETRY
    if in_atomic or is_inline(request):  # `apply()` has no stamp for its steps to keep.
        return parent, Relation.CHILD
    is_step = task.name in _SENDERS_OF_STEPS or _is_step(parent, request, name, options)
    return parent, Relation.STEP if is_step else Relation.CHILD


def _is_step(parent: Parent, request: Request, name: str, options: Kwargs) -> bool:
    if request.id in (options.get("parent_id"), workflows_parent.get()):
        return True
    # A chord's body, or its errback. By name only if need be: the task may call that one too.
    if parent.chord_body is None:
        parent.chord_body = {
            canvas.options_of(step).get("task_id") or step["task"]
            for step in canvas.steps_in(request.chord)
        }
    return not parent.chord_body.isdisjoint(
        (name, options.get("task_id"), options.get("parent_id"))
    )


def scopes_of_call(
    rules: Scopes,
    args: Args | None,
    kwargs: Kwargs | None,
    parent: Parent | None,
    relation: Relation,
) -> list[str] | None:
    try:
        return within_limits(rules.of(args, kwargs), rules.task)
    except Exception as error:
        raise_if_interrupt(error)
        # Celery would drop the retry without a word, or fail the step before this one.
        if parent and relation in (Relation.RETRY, Relation.STEP):
            return parent.header.scopes if relation is Relation.RETRY else None
        raise


def inherit_stamps(
    header: Header, parent: Parent, relation: Relation, may_gain_scopes: bool
) -> None:
    """`may_gain_scopes`: it has later steps, or only the worker will know its scopes."""
    if relation is not Relation.CHILD:
        header.stamp = parent.header.stamp
    if relation is Relation.STEP:
        header.inherited = parent.header.inherited
        return
    stamps = parent.stamps()
    if not may_gain_scopes:
        stamps = {scope: stamps[scope] for scope in header.scopes or () if scope in stamps}
    header.inherited = stamps or None


def added_by_replacement(steps: Sequence[Step]) -> list[Step]:
    """The steps that were not already to follow the running task."""

    def identity(step: Step) -> tuple[str, str | None]:
        return step["task"], canvas.options_of(step).get("task_id")

    task = current_worker_task()
    assert task is not None
    request = task.request
    tail = canvas.following(
        {"chain": request.chain, "link": request.callbacks, "chord": request.chord}
    )
    known = set(map(identity, tail + canvas.errbacks({"link_error": request.errbacks}, tail)))
    return [step for step in steps if identity(step) not in known]


def scoped(app: App, steps: Sequence[Step]) -> list[Step]:
    return [step for step in steps if scopes_of(find_task(app, canvas.name_of_work(step)))]


def may_be_scoped(app: App, steps: Sequence[Step]) -> bool:
    tasks = [find_task(app, name) for name in set(map(canvas.name_of_work, steps))]
    return any(task is None or scopes_of(task) for task in tasks)


def later_scopes(app: App, steps: Sequence[Step]) -> set[str]:
    """The scopes of the steps that will inherit a call's stamp."""
    return {scope for step in steps for scope in _scopes_of_step(app, step)}


def _scopes_of_step(app: App, step: Step) -> Sequence[str]:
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


def routes_for(app: App, steps: Sequence[Step], parent: Parent | None) -> dict[str, Route] | None:
    """Where this release sends each later step, for a worker that has never heard of it."""
    earlier: Mapping[str, Route] = (parent.header.routes if parent else None) or {}
    routes = {}
    for name, step in {step["task"]: step for step in steps}.items():
        task = find_task(app, name)
        if task is None and name in earlier:
            routes[name] = earlier[name]
        elif route := _route(app, task, step):
            routes[name] = route
    return routes or None


def _route(app: App, task: Task | None, step: Step) -> Route | None:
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


def follow_route(name: str, options: Options, parent: Parent) -> None:
    """Send a step that this release does not know where the release that made it would have."""
    route = (parent.header.routes or {}).get(name)
    if not route or any(options.get(key) for key in _ROUTING):
        return
    try:
        chosen = {key: str(route[key]) for key in _ROUTING if key in route}
        if "queue" in chosen:
            chosen["queue"] = load_declaration(chosen["queue"])
        options.update(chosen)
    except Exception as error:  # A header that makes no sense leaves the routing to Celery.
        raise_if_interrupt(error)
