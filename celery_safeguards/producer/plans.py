"""Deciding, for one call of a task, whether it waits and how it is marked."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from celery import Celery
from django.db import Error

from celery_safeguards import canvas, conf, lineage, running
from celery_safeguards.canvas import Step
from celery_safeguards.contrib import locks
from celery_safeguards.db import connections, transactions
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.lineage import Kin
from celery_safeguards.message import Header
from celery_safeguards.policy import Policy, find_task, policy_of, waits_for_commit
from celery_safeguards.producer import call_sites
from celery_safeguards.scopes import ANY_SCOPE
from celery_safeguards.utils import log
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


@contextmanager
def immediacy(is_on: bool) -> Iterator[None]:
    token = is_immediate.set(is_on)
    try:
        yield
    finally:
        is_immediate.reset(token)


def plan(
    app: Celery, task: Any, name: str, args: Any, kwargs: Any, options: dict[str, Any]
) -> Plan | None:
    """None if the call is to be left exactly as it is. May add a route to `options`."""
    steps = canvas.following_call(name, args, options)
    own = policy_of(task)
    mapping = [{"task": name, "kwargs": kwargs}] if name in canvas.MAPS else []
    # Those that will count as created with this call.
    heirs = [*steps, *lineage.scoped(app, [*mapping, *canvas.errbacks(options, steps)])]
    has_origin = running.task() or options.get("retries")
    if not (own or heirs or mapping or has_origin or conf.settings().all_tasks):
        return None
    opened = transactions.open_connections()
    if opened and transactions.under_test_case(opened):
        return None
    origin, kin = lineage.trace(name, options, any(c.in_atomic_block for c in opened))
    waits = waits_for_commit(task) or any_waits(app, [*steps, *mapping])
    policy = own or (_DEFAULT if waits else None)
    may_wait = kin is Kin.CHILD and not is_immediate.get()
    awaited = opened if may_wait and waits else []
    if policy is None and opened and may_wait and conf.settings().all_tasks == "warn":
        call_sites.warn(name)

    header = Header()
    if own and own.scopes:
        header.scopes = lineage.scopes_of_call(own.scopes, args, kwargs, origin, kin)
    if header.scopes:
        header.era = locks.era.get() or None
    if own and own.once:
        header.once = random_id()
    if steps:
        header.routes = lineage.routes_for(app, steps, origin)
    if origin:
        lineage.inherit_stamps(header, origin, kin, may_gain_scopes=bool(heirs) or task is None)
        if task is None:
            lineage.follow_route(name, options, origin)
    if policy is None and not heirs and header == Header():
        return None

    unshared = [scope for scope in header.scopes or () if scope not in (header.inherited or ())]
    if kin in (Kin.RETRY, Kin.REPLACEMENT) and header.stamp is not None:
        added = lineage.added_by_replacement(heirs) if kin is Kin.REPLACEMENT else []
        if new := {*unshared, *lineage.later_scopes(app, added)}.difference(header.inherited or ()):
            _stamp_new_work(header, header.stamp, new, lineage.later_scopes(app, heirs) - new)
    needs_stamp = kin is not Kin.STEP and (bool(unshared) or lineage.may_be_scoped(app, heirs))
    may_be_held = own is not None and (bool(awaited) or not opened)
    planned = Plan(policy, header, awaited, needs_stamp and header.stamp is None, may_be_held)
    if awaited and task is None:  # Only the worker will know its scopes.
        planned.later_scopes = (ANY_SCOPE,)
    elif awaited and heirs:
        planned.later_scopes = lineage.later_scopes(app, heirs)
    return planned


def any_waits(app: Celery, steps: Sequence[Step]) -> bool:
    """A call waits too if it would set off a task that has to."""
    names = set(map(canvas.name_of_work, steps))
    return any(waits_for_commit(find_task(app, name)) for name in names)


def _stamp_new_work(header: Header, old_stamp: int, new: set[str], old: set[str]) -> None:
    """The `old` scopes are those of the rest of the origin's workflow, which keeps its stamp."""
    stamp = read_stamp()
    if ANY_SCOPE in new:
        header.stamp = stamp
    for scope in (new | old).difference([ANY_SCOPE], header.inherited or ()):
        header.inherit(scope, stamp if scope in new else old_stamp)


def read_stamp() -> int:
    """With the database down, the task is still sent. In doubt it runs."""
    try:
        return Database(timeout=connections.CALL_TIMEOUT).clock()
    except (Error, *connections.BANS_ON_QUERIES) as error:
        template = (
            "Cannot read the database's clock (%s). No cutoff will skip tasks sent meanwhile."
        )
        log.once(logging.WARNING, "clock", template, describe(error))
        return END_OF_TIME
