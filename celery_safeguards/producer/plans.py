"""Deciding, for one call of a task, whether it waits and what its header says."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass

from celery_safeguards import canvas, conf, lineage
from celery_safeguards.compat.celery import current_worker_task
from celery_safeguards.contrib import locks
from celery_safeguards.db import connections, transactions
from celery_safeguards.db.capabilities import call_signature
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.lineage import Parent, Relation
from celery_safeguards.message import Header
from celery_safeguards.policy import Policy, find_task, policy_of, waits_for_commit
from celery_safeguards.scopes import ANY_SCOPE
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.protocols import App, Args, Kwargs, Options, Step, Task
from celery_safeguards.utils.text import describe
from celery_safeguards.utils.timestamps import END_OF_TIME

is_immediate: ContextVar[bool] = ContextVar("is_immediate", default=False)

_DEFAULT = Policy()


@dataclass(slots=True)
class Plan:
    #: None: Celery publishes it, as it would without us.
    policy: Policy | None
    header: Header
    #: The transactions that it waits for.
    awaited: Sequence[Connection]
    #: Whether anything will read its stamp.
    needs_stamp: bool
    #: Whether it is a `safe_task`, and no rollback could take a row of it.
    may_be_held: bool
    #: The scopes, other than its own, for which its stamp will be read.
    later_scopes: Collection[str] = ()
    #: Whether it is to have a row until it ends.
    is_tracked: bool = False


def plan(
    app: App,
    task: Task | None,
    name: str,
    args: Args | None,
    kwargs: Kwargs | None,
    options: Options,
) -> Plan | None:
    """Decide what a call waits for, and what its header says.

    None if the call is to be left exactly as it is. May add a route to `options`.
    """
    own, steps = policy_of(task), canvas.following_call(name, args, options)
    mapping: list[Step] = [{"task": name, "kwargs": kwargs}] if name in canvas.MAPS else []
    errbacks = canvas.errbacks(options, steps)
    # The tasks that will count as created with this call.
    successors = [*steps, *lineage.scoped(app, [*mapping, *errbacks])]
    may_inherit = current_worker_task() or options.get("retries")
    # Then only our header tells the caller's keywords.
    is_masked = options.get("kwargsrepr") is not None
    if not (own or successors or mapping or may_inherit or is_masked or conf.settings().all_tasks):
        return None
    opened = transactions.open_connections()
    if opened and transactions.under_test_case(opened):
        return None

    parent, relation = lineage.trace(name, options, any(c.in_atomic_block for c in opened))
    waits = waits_for_commit(task) or any_waits(app, [*steps, *mapping])
    policy = own or (_DEFAULT if waits else None)
    awaitable = opened if relation is Relation.CHILD and not is_immediate.get() else []

    header = _own_header(own, args, kwargs, parent, relation)
    if steps:
        header.routes = lineage.routes_for(app, steps, parent)
    if parent:
        lineage.inherit_stamps(header, parent, relation, bool(successors) or task is None)
        if task is None:
            lineage.follow_route(name, options, parent)
    is_plain = policy is None and not successors and header == Header()
    if is_masked:
        header.hidden, header.call_signature = True, _signature_of(args, kwargs)
    if is_plain:
        return Plan(None, header, (), needs_stamp=False, may_be_held=False) if is_masked else None

    needs_stamp = _stamp_added_scopes(app, header, relation, successors)
    awaited = awaitable if waits else []
    may_be_held = own is not None and (bool(awaited) or not opened)
    if may_be_held and (options.get("eta") or options.get("countdown")):
        header.call_signature = _signature_of(args, kwargs)  # So that `status` need not decode it.
    planned = Plan(policy, header, awaited, needs_stamp, may_be_held)
    chosen = own or (
        policy_of(find_task(app, canvas.name_of_work(mapping[0]))) if mapping else None
    )
    if chosen.durable if chosen else task is not None and conf.settings().all_tasks is True:
        planned.is_tracked = True
        _describe_for_row(header, options, [*steps, *errbacks], parent, relation)
    if awaited and task is None:  # Only the worker will know its scopes.
        planned.later_scopes = (ANY_SCOPE,)
    elif awaited and successors:
        planned.later_scopes = lineage.later_scopes(app, successors)
    return planned


def _signature_of(args: Args | None, kwargs: Kwargs | None) -> str | None:
    with suppress(TypeError):  # Celery has its own errors for arguments of the wrong type.
        return call_signature(args or (), kwargs or {})
    return None


def _own_header(
    policy: Policy | None,
    args: Args | None,
    kwargs: Kwargs | None,
    parent: Parent | None,
    relation: Relation,
) -> Header:
    """The part of a header that the task's own options decide."""
    header = Header()
    if policy and policy.scopes:
        header.scopes = lineage.scopes_of_call(policy.scopes, args, kwargs, parent, relation)
    if header.scopes:
        header.lock_generation = locks.generation.get() or None
    if policy and policy.once:
        header.once = random_id()
    return header


def _describe_for_row(
    header: Header, options: Options, later: list[Step], parent: Parent | None, relation: Relation
) -> None:
    """`later` has the tasks whose signatures, and so whose arguments, are in this one's body."""
    if parent and relation in (Relation.RETRY, Relation.REPLACEMENT):
        header.follows, header.hidden = parent.header.token, parent.header.hidden
        header.database = parent.header.database
    for each in (options, *map(canvas.options_of, later)):
        if each.get("argsrepr") is not None or each.get("kwargsrepr") is not None:
            header.hidden = True
    if later and header.routes is None:
        header.routes = {}


def _stamp_added_scopes(
    app: App, header: Header, relation: Relation, successors: list[Step]
) -> bool:
    """Stamp the scopes that a retry or a replacement adds. Returns whether a stamp is still due."""
    fresh = {scope for scope in header.scopes or () if scope not in (header.inherited or ())}
    if relation is Relation.STEP:
        return False
    if header.stamp is None:
        return bool(fresh) or lineage.may_be_scoped(app, successors)
    added = lineage.added_by_replacement(successors) if relation is Relation.REPLACEMENT else []
    if new := (fresh | lineage.later_scopes(app, added)).difference(header.inherited or ()):
        _stamp_new_work(header, header.stamp, new, lineage.later_scopes(app, successors) - new)
    return False


def any_waits(app: App, steps: Sequence[Step]) -> bool:
    """A call waits too if it would set off a task that has to."""
    names = set(map(canvas.name_of_work, steps))
    return any(waits_for_commit(find_task(app, name)) for name in names)


def _stamp_new_work(header: Header, old_stamp: int, new: set[str], old: set[str]) -> None:
    """The `old` scopes are those of the rest of the parent's workflow, which keeps its stamp."""
    stamp = read_stamp()
    if ANY_SCOPE in new:
        header.stamp = stamp
    for scope in (new | old).difference([ANY_SCOPE], header.inherited or ()):
        header.inherit(scope, stamp if scope in new else old_stamp)


def read_stamp() -> int:
    """With the database down, the task is still sent. In doubt it runs."""
    try:
        return Database(timeout=connections.CALL_TIMEOUT, apart=True).clock()
    except Exception as error:  # A test runner's ban too.
        raise_if_interrupt(error)
        template = (
            "Cannot read the database's clock (%s). No cutoff will skip tasks sent meanwhile."
        )
        log.once(logging.WARNING, "clock", template, describe(error))
        return END_OF_TIME
