"""What a release's messages depend on: each task's name, parameters, scopes and queue."""

from dataclasses import dataclass
from inspect import Signature

from celery_safeguards import conf
from celery_safeguards.operations.signatures import fingerprints, parameters
from celery_safeguards.policy import scopes_of
from celery_safeguards.utils.protocols import App, Args, Kwargs, Task

_ROUTING = ("queue", "exchange", "routing_key")


@dataclass(frozen=True)
class Contract:
    parameters: Signature
    #: None if its router gives no answer without a call's arguments.
    queue: str | None
    scopes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Release:
    namespace: str
    tasks: dict[str, Contract]


@dataclass(frozen=True)
class Finding:
    #: What has changed, what would happen, and what to do.
    change: str
    effect: str
    remedies: tuple[str, ...] = ()
    #: If not, it is only worth knowing.
    is_breaking: bool = True


def of_app(app: App) -> Release:
    tasks = {}
    for name, task in app.tasks.items():
        if not name.startswith("celery."):  # Celery's own differ from version to version.
            runs = app.tasks[name_that_runs(app, name) or name]
            declared = parameters.declared(runs)
            rules = scopes_of(task)
            scopes = {
                fingerprints.of_scope(spec, declared.parameters, type(task).__module__)
                for spec in (rules.specs if rules else ())
            }
            tasks[name] = Contract(declared, destination(app, name), tuple(sorted(scopes)))
    return Release(conf.namespace(app), tasks)


def is_retired(name: str) -> bool:
    return conf.settings().renamed.get(name, name) in conf.settings().retired


def name_that_runs(app: App, name: str) -> str | None:
    """The task that a worker gives a message of this name to, after `RENAMED`."""
    newest = conf.settings().renamed.get(name, name)
    return next((each for each in (newest, name) if each in app.tasks), None)


def destination(
    app: App,
    name: str,
    args: Args = (),
    kwargs: Kwargs | None = None,
    options: Kwargs | None = None,
) -> str | None:
    """The queue of a call, or else its exchange and routing key."""
    task: Task | None = app.tasks.get(name)
    given = {key: (options or {}).get(key) or getattr(task, key, None) for key in _ROUTING}
    try:
        route = app.amqp.router.route(given, name, args, kwargs, task)
    except Exception:  # The user's router may need the arguments, or a database.
        return None
    queue, key = route.get("queue"), route.get("routing_key")
    exchange = getattr(route.get("exchange"), "name", route.get("exchange"))
    if queue is None and not exchange:
        queue = app.amqp.default_queue
    if queue is not None:
        own = queue.exchange
        # Unless a direct route has both, Celery sends straight to the queue.
        is_straight = getattr(own, "type", "direct") == "direct" and not (exchange and key)
        exchange, key = exchange or getattr(own, "name", ""), key or queue.routing_key
        if is_straight or (exchange, key) == (own.name, queue.routing_key):
            return str(queue.alias or queue.name)  # A broadcast's own name is random.
    return f"exchange {exchange}, routing key {key or 'none'}"
