"""The worker's check, just before a task's body."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from time import sleep
from typing import Any

import celery
from celery import states
from celery.app.task import Context
from celery.exceptions import Ignore, SoftTimeLimitExceeded, TaskRevokedError
from django.db import Error

from celery_safeguards import backends, canvas, claim, conf, lifecycle, lineage, routing
from celery_safeguards.claim import Claim, Ending, SentBack
from celery_safeguards.compat import patches
from celery_safeguards.compat.celery import current_task, current_worker_task
from celery_safeguards.compat.patches import Method
from celery_safeguards.db import connections, pauses, revocations, rows, sql
from celery_safeguards.db.revocations import reason_to_skip
from celery_safeguards.db.rows import State
from celery_safeguards.db.sql import Connection
from celery_safeguards.lifecycle import DUPLICATE, Skipped
from celery_safeguards.message import Header, Message
from celery_safeguards.policy import Policy, scopes_of
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation import errbacks
from celery_safeguards.revocation.sending_back import send_back
from celery_safeguards.revocation.skipping import Skip
from celery_safeguards.revocation.suspending import suspend
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import Args, Kwargs, Task
from celery_safeguards.utils.text import describe
from celery_safeguards.utils.timestamps import END_OF_TIME


def install(task_class: Any, policy: Policy) -> None:
    own = vars(task_class).get("before_start")
    # Celery stores STARTED before our check: over a copy's final state, or for a paused task.
    is_tracked_by_us = bool(policy.once or policy.scopes) and task_class.track_started

    def before_start(task: Task, task_id: str, args: Args, kwargs: Kwargs) -> None:
        try:
            _admit(task, args, kwargs)
        except Ignore as ignored:  # Celery copies and formats each frame, twice.
            ignored.__traceback__ = None
            raise
        if is_tracked_by_us:
            _store_started(task)
        (own or task_class.__base__.before_start)(task, task_id, args, kwargs)

    task_class.before_start = before_start
    if is_tracked_by_us:
        task_class.track_started = False
    # Its own `__call__` may never call Celery's.
    if task_class.__call__ is not celery.Task.__call__:
        patches.wrap(task_class, "__call__", unless_item_is_revoked)


def _store_started(task: Task) -> None:
    request = task.request
    if not (request.is_eager or request.ignore_result or task.ignore_result):
        facts = {"pid": os.getpid(), "hostname": request.hostname}
        task.backend.store_result(request.id, facts, states.STARTED, request=request)


def unless_item_is_revoked(stock: Method, task: Task, /, *args: object, **kwargs: object) -> object:
    """A task's `__call__`, which passes over the skipped items of `map`, `starmap` and `chunks`."""
    if errbacks.skip_if_revoked(task, args, kwargs):
        return None
    mapper = current_task()
    if mapper is None or mapper.name not in canvas.MAPS:
        return stock(task, *args, **kwargs)
    is_checked = scopes_of(task) and not lineage.is_inline(mapper.request)
    if (skip := _why_skip_item(mapper, task, args, kwargs) if is_checked else None) is None:
        try:
            return stock(task, *args, **kwargs)
        except Skip as raised:
            skip = raised.ending
    lifecycle.announce(Context(vars(mapper.request), task=task.name), skip)
    return None


def _why_skip_item(mapper: Task, task: Task, args: Args, kwargs: Kwargs) -> Skipped | None:
    header, namespace = lineage.as_parent(mapper.request).header, conf.namespace(task.app)
    database = connections.Database(timeout=connections.CALL_TIMEOUT)
    while True:
        try:
            if header.scopes is None:  # Once an item has run, the message cannot wait any more.
                scopes = database.run(_unrevoked, namespace, header, _scopes_of_items(mapper, task))
                if paused := database.run(pauses.paused, namespace, scopes):
                    suspend(mapper, header, scopes, paused[0])
            # While it runs, the item's scopes are the message's, for its children and `is_revoked`.
            header.scopes = _scopes_from_arguments(task, args, kwargs)
            reason = database.run(_why_revoked, namespace, header)
            return Skipped("revoked", reason) if reason else None
        except Error as error:
            _log_outage(error)
            sleep(1)  # Sent back, the message would repeat its earlier items.


def _unrevoked(
    connection: Connection, namespace: str, header: Header, items: list[list[str]]
) -> list[str]:
    """The scopes of the items that no cutoff covers."""
    cutoffs = revocations.cutoffs(connection, namespace, chain(*items))
    left = (own for own in items if not reason_to_skip(replace(header, scopes=own), cutoffs))
    return list(set(chain(*left)))


def _scopes_of_items(mapper: Task, task: Task) -> list[list[str]]:
    items = (mapper.request.kwargs or {}).get("it") or ()
    calls = ([item] for item in items) if mapper.name == "celery.map" else items
    return [_scopes_from_arguments(task, args, {}) for args in calls]


def _admit(task: Task, args: Args, kwargs: Kwargs) -> None:
    """Return if the task may run. Otherwise end it, or let it wait, and raise `Ignore`."""
    request = task.request
    if lineage.is_inline(request):
        return
    header, claimed = lineage.as_parent(request).header, claim.current.get()
    sent_with = header.scopes or []
    # This release may give it scopes that its producer's did not.
    header.scopes = list(dict.fromkeys([*sent_with, *_scopes_from_arguments(task, args, kwargs)]))
    is_known = header.scopes == sent_with and all(_is_dated(header, each) for each in sent_with)
    if claimed and claimed.is_unrevoked and is_known:
        return
    # A worker with the bootstep has seen to the copies already.
    needs_claim = header.once is not None and claimed is None and not request.is_eager
    if not header.scopes and not needs_claim:
        return
    if skip := _why_not_run(task, header, needs_claim, None if is_known else claimed):
        lifecycle.finalize(task.app, Context(vars(request), task=task.name), skip)
        raise Ignore(TaskRevokedError(skip.reason))  # An eager call makes its result from this.


def is_revoked() -> bool:
    """Inside a running task: has one of its scopes been revoked since it was created?"""
    task = current_worker_task()
    if task is None:
        return False
    parent = lineage.as_parent(task.request)
    if not parent.header.scopes:
        return False
    header = replace(parent.header, inherited=parent.stamps())
    namespace = conf.namespace(task.app)
    try:
        cutoffs = connections.Database(timeout=connections.CALL_TIMEOUT).run(
            revocations.cutoffs, namespace, parent.header.scopes
        )
    except Error as error:
        template = "Cannot read cutoffs (%s). Until the database is back, is_revoked() says no."
        log.once(logging.WARNING, "is_revoked", template, describe(error))
        return False
    return reason_to_skip(header, cutoffs) is not None


def _scopes_from_arguments(task: Task, args: Args, kwargs: Kwargs) -> list[str]:
    try:
        return rules.of(args, kwargs) if (rules := scopes_of(task)) else []
    except Exception as error:
        template = (
            "A %s task has only the scopes that it was sent with: its arguments make none (%s)."
        )
        log.once(logging.WARNING, (task.name, "scope"), template, task.name, type(error).__name__)
        return []


def _why_not_run(
    task: Task, header: Header, needs_claim: bool, unindexed: Claim | None
) -> Skipped | None:
    """Why the task is not to run, if so. A paused one does not return."""
    database, namespace = connections.Database(), conf.namespace(task.app)
    database.timeout = claim.timeout(task, task.request.timelimit, database.connect_time)
    # Sent back, it would be another copy, and one that this copy's claim shuts out.
    may_hold_claim = needs_claim and task.acks_late
    while True:
        try:
            created_at = None
            if unindexed and unindexed.row_id is not None:
                its_own = connections.Database(unindexed.alias, timeout=database.timeout)
                created_at = its_own.run(_index, namespace, header.scopes or [], unindexed)
            reason, paused = database.run(_read_scopes, namespace, header, created_at)
            # A broadcast's queue is this worker's alone, so nothing could bring it back.
            exchange = (task.request.delivery_info or {}).get("exchange")
            if paused and not reason and not routing.broadcasts(task.app, exchange):
                suspend(task, header, header.scopes or (), paused[0])
            if reason and not task.request.is_eager:
                backends.require(task.app, task.name)
            # Even if revoked: a late copy must not overwrite the result of one that ran.
            if needs_claim:
                may_hold_claim = True
                if not _claim_for_good(task, header, database.timeout):
                    return DUPLICATE
            return Skipped("revoked", reason) if reason else None
        except Ignore:
            raise
        except Exception as error:  # The soft time limit too, if the database hangs.
            if task.request.is_eager:
                if isinstance(error, connections.BANS_ON_QUERIES):
                    return None
                raise
            _log_outage(error)
            with suppress(SoftTimeLimitExceeded):
                if not may_hold_claim:
                    _try_again_later(task)
                sleep(1)


def _claim_for_good(task: Task, header: Header, timeout: float) -> bool:
    """With no bootstep to report its end, the same copy may start again, and no other."""
    queue = (task.request.delivery_info or {}).get("routing_key") or ""
    message = Message.unreadable(task.name, task.request.id, queue, replace(header))
    claim.give_token(message.header)
    asked = Claim(message, header.copy or 0)
    ending = Ending(State.PASSED, "a worker with no SafeguardsStep started it")
    database = connections.Database(asked.alias, timeout=timeout)
    return database.run(Environment(task.app).claim_and_end, asked, ending)


def _is_dated(header: Header, scope: str) -> bool:
    return header.stamp_for(scope) not in (None, END_OF_TIME)


def _log_outage(error: Exception) -> None:
    template = "Cannot read cutoffs (%s). Tasks that need the database wait for it."
    log.once(logging.ERROR, "cutoffs", template, describe(error))


def _index(connection: Connection, namespace: str, scopes: list[str], claimed: Claim) -> int | None:
    """Add the scopes that its row lacks. Returns when that row was created."""
    if scopes != claimed.message.header.scopes:
        lifecycle.add_scopes(connection, namespace, claimed, scopes)
    return rows.created_at(connection, claimed.row_id or 0)


def _read_scopes(
    connection: Connection, namespace: str, header: Header, existed_at: int | None
) -> tuple[str | None, list[str]]:
    """Why it is revoked, if it is, and which of its scopes are paused."""
    reason = _why_revoked(connection, namespace, header, existed_at)
    return reason, pauses.paused(connection, namespace, header.scopes or ())


def _why_revoked(
    connection: Connection, namespace: str, header: Header, existed_at: int | None = None
) -> str | None:
    scopes = header.scopes or []
    undated = [scope for scope in scopes if not _is_dated(header, scope)]
    # With no scope too: an outage should fail a read, and not leave a claim in doubt.
    existed_at = existed_at or (sql.clock(connection) if undated or not scopes else 0)
    cutoffs = revocations.cutoffs(connection, namespace, scopes)
    if reason := reason_to_skip(header, cutoffs):
        return reason
    # A later cutoff stops it, and what it sends.
    for scope in undated:
        header.inherit(scope, existed_at)
    return reason_to_skip(header, cutoffs)


def _try_again_later(task: Task) -> None:
    """Send the task back with a countdown, and raise `Ignore`. Returns if the broker is away."""
    try:
        send_back(task, countdown=claim.countdown())
    except Exception as refusal:
        template = "Cannot send tasks back to the broker (%s). They wait in this worker."
        log.once(logging.ERROR, "send back", template, describe(refusal))
    else:
        raise SentBack
