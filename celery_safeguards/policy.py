"""Looking a task up: which safeguards it asked for, and where its result goes."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import cast

from celery_safeguards import conf
from celery_safeguards.compat.celery import registered_task
from celery_safeguards.scopes import Scopes
from celery_safeguards.utils.protocols import App, Backend, Options, Request, Task


@dataclass(frozen=True)
class Policy:
    scopes: Scopes | None = None
    on_commit: bool = True
    durable: bool = True
    once: bool = False


#: Each `safe_task`'s function and options. Celery makes the task only when the app is finalized.
declared: list[tuple[Callable[..., object], Options]] = []


def find_task(app: App, name: str) -> Task | None:
    """Finalizing the app would fix its settings early, so until then only safe tasks are found."""
    if (task := registered_task(app, name)) is not None or app.finalized:
        return task
    count, by_name = vars(app).get("safeguards_declared", (0, {}))
    for function, options in declared[count:]:
        known_as = options.get("name") or app.gen_task_name(function.__name__, function.__module__)
        by_name[known_as] = SimpleNamespace(**{**options, "name": known_as})
    vars(app)["safeguards_declared"] = len(declared), by_name
    return cast(Task | None, by_name.get(name))


def task_sent_as(app: App, name: str) -> Task | None:
    """The task that runs a message of this name, which may be in RENAMED."""
    return find_task(app, conf.settings().renamed.get(name, name)) or find_task(app, name)


def policy_of(task: Task | None) -> Policy | None:
    """None for a task that is not a `safe_task`, or that this process does not know."""
    policy: Policy | None = getattr(task, "safeguards_policy", None)
    return policy


def waits_for_commit(task: Task | None) -> bool:
    policy = policy_of(task)
    return policy.on_commit if policy else conf.settings().all_tasks is True


def scopes_of(task: Task | None) -> Scopes | None:
    policy = policy_of(task)
    return policy.scopes if policy else None


def backend_of(app: App, name: str) -> Backend:
    return (app.tasks.get(name) or app).backend


def stores_errors(task: Task | None, request: Request) -> bool:
    if task is None:
        return True
    ignored = vars(request).get("ignore_result")
    if ignored is None:
        ignored = task.ignore_result
    return bool(not ignored or task.store_errors_even_if_ignored)
