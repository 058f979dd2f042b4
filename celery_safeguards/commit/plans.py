"""Deciding, for one call of a task, whether it waits and how it is marked."""

import logging
import sys
from collections.abc import Collection, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded

from celery_safeguards import conf, locks, log, running, workflows
from celery_safeguards.commit import lineage, transactions
from celery_safeguards.commit.lineage import Kin
from celery_safeguards.instants import END_OF_TIME
from celery_safeguards.marks import Marks
from celery_safeguards.policy import Policy, find_task, policy_of
from celery_safeguards.scopes import ANY_SCOPE
from celery_safeguards.store import connections, sql
from celery_safeguards.store.rows import random_id
from celery_safeguards.store.sql import Connection
from celery_safeguards.text import describe, printable
from celery_safeguards.workflows import Step

is_immediate: ContextVar[bool] = ContextVar("is_immediate", default=False)

_DEFAULT = Policy()
_MAPS = frozenset({"celery.map", "celery.starmap", "celery.chunks"})
_LIBRARIES = frozenset(
    {
        "celery",
        "celery_once",
        "celery_safeguards",
        "celery_singleton",
        "ddtrace",
        "sentry_sdk",
        "tenant_schemas_celery",
    }
)
_warned_sites: set[tuple[str, int]] = set()


@dataclass(slots=True)
class Plan:
    #: None: Celery publishes it, as it would without us.
    policy: Policy | None
    marks: Marks
    #: The transactions that it waits for.
    awaited: Sequence[Connection]
    #: Whether anything will read its stamp.
    needs_stamp: bool
    #: Whether it is a `safe_task`, and no rollback could take a row of it.
    may_be_held: bool
    #: The scopes, other than its own, for which its stamp will be read.
    later_scopes: Collection[str] = ()


def plan(
    app: Celery, task: Any, name: str, args: Any, kwargs: Any, options: dict[str, Any]
) -> Plan | None:
    """None if the call is to be left exactly as it is. May add a route to `options`."""
    steps = workflows.following_call(name, args, options)
    own = policy_of(task)
    mapping = [{"task": name, "kwargs": kwargs}] if name in _MAPS else []
    has_origin = running.task() or options.get("retries")
    if not (own or steps or mapping or has_origin or conf.settings().all_tasks):
        return None
    opened = transactions.open_connections()
    if opened and transactions.under_test_case(opened):
        return None
    origin, kin = lineage.trace(name, options, any(c.in_atomic_block for c in opened))
    policy = own or policy_for_undecorated(app, [*steps, *mapping] if mapping else steps)
    may_wait = kin is Kin.CHILD and not is_immediate.get()
    awaited = opened if may_wait and policy and policy.on_commit else []
    if policy is None and opened and may_wait and conf.settings().all_tasks == "warn":
        _warn_about_call_site(name)

    marks = Marks(scopes=own.scopes.of(args, kwargs) if own and own.scopes else None)
    if marks.scopes:
        marks.era = locks.era.get() or None
    if own and own.once:
        marks.once = random_id()
    if steps:
        marks.routes = lineage.routes_for(app, steps, origin)
    if origin:
        lineage.inherit_stamps(marks, origin, kin, may_gain_scopes=bool(steps) or task is None)
        if task is None:
            lineage.follow_route(name, options, origin)
    if policy is None and not steps and marks == Marks():
        return None

    unshared = [scope for scope in marks.scopes or () if scope not in (marks.inherited or ())]
    if kin is Kin.SUCCESSOR and unshared and marks.stamp is not None:
        stamp = read_stamp()  # Its origin's stamp is for the rest of the workflow.
        for scope in unshared:
            marks.inherit(scope, stamp)
    needs_stamp = kin is not Kin.STEP and (bool(unshared) or _may_be_scoped(app, steps))
    may_be_held = own is not None and (bool(awaited) or not opened)
    planned = Plan(policy, marks, awaited, needs_stamp and marks.stamp is None, may_be_held)
    if awaited and task is None:  # Only the worker will know its scopes.
        planned.later_scopes = (ANY_SCOPE,)
    elif awaited and steps:
        planned.later_scopes = lineage.later_scopes(app, steps)
    return planned


def policy_for_undecorated(app: Celery, steps: Sequence[Step]) -> Policy | None:
    """A task waits too with ALL_TASKS, or when it would set off a safe task that has to wait."""
    if conf.settings().all_tasks is True:
        return _DEFAULT
    policies = [policy_of(find_task(app, name)) for name in set(map(_name_of_work, steps))]
    return _DEFAULT if any(policy and policy.on_commit for policy in policies) else None


def _name_of_work(step: Step) -> str:
    """`map`, `starmap` and `chunks` are tasks of Celery's own, which call another's function."""
    mapped = (step.get("kwargs") or {}).get("task") if step["task"] in _MAPS else None
    return str((mapped if isinstance(mapped, Mapping) else step).get("task"))


def _may_be_scoped(app: Celery, steps: Sequence[Step]) -> bool:
    tasks = [find_task(app, name) for name in {step["task"] for step in steps}]
    return any(task is None or (policy_of(task) or _DEFAULT).scopes for task in tasks)


def read_stamp() -> int:
    """With the database down, the task is still sent. In doubt it runs."""
    try:
        return connections.for_reading().run(sql.clock)
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        template = (
            "Cannot read the database's clock (%s). No cutoff will skip tasks sent meanwhile."
        )
        log.once(logging.WARNING, "clock", template, describe(error))
        return END_OF_TIME


def _warn_about_call_site(name: str) -> None:
    frame: FrameType = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    site = (frame.f_code.co_filename, frame.f_lineno)
    if site not in _warned_sites:
        _warned_sites.add(site)
        log.logger.warning(
            "%s:%d sends task %s inside a transaction. With ALL_TASKS=True it would wait for the "
            "commit.",
            *site,
            printable(name),
        )
