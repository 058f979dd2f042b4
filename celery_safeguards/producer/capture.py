"""`send_task` with the safeguards. Every way of calling a task comes through it."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from celery import Celery
from django.db import DEFAULT_DB_ALIAS
from kombu import Connection

from celery_safeguards import conf, signals
from celery_safeguards.compat.celery import active_apps
from celery_safeguards.contrib import locks
from celery_safeguards.db import transactions
from celery_safeguards.message import HEADER
from celery_safeguards.policy import find_task, waits_for_commit
from celery_safeguards.producer import plans, recorder
from celery_safeguards.producer.outbox import Outgoing, send_now
from celery_safeguards.relay import publisher
from celery_safeguards.relay.publisher import Publisher

#: An option of `send_task`: send this through Celery, with the header that it has.
VERBATIM = "safeguards_verbatim"


def immediately() -> AbstractContextManager[None]:
    """Tasks sent inside this block do not wait for the commit, and a rollback leaves them sent."""
    return plans.immediacy(True)


def send_task(
    stock: Callable[..., Any],
    app: Celery,
    name: str,
    args: Any,
    kwargs: Any,
    options: dict[str, Any],
) -> Any:
    send = partial(stock, app, name, args, kwargs)
    if options.pop(VERBATIM, False):
        return send(**options)
    task = options.get("task_type") or find_task(app, name)
    plan = plans.plan(app, task, name, args, kwargs, options)
    if plan is None:
        if HEADER in (options.get("headers") or ()):  # A retry's, or passed on by its parent.
            options["headers"] = {k: v for k, v in options["headers"].items() if k != HEADER}
        return send(**options)

    if plan.needs_stamp and not plan.awaited:
        plan.header.stamp = plans.read_stamp()
    broker = publisher.for_callers(app)
    lent = _chosen_connection(options)
    elsewhere = _other_broker(app, broker, lent)
    if plan.policy is None or (elsewhere and not plan.awaited):
        options["headers"] = {**(options.get("headers") or {}), HEADER: plan.header.dump()}
        return send(**options)

    message, result = recorder.record(send, app, broker.template, options)
    if message is None:
        return result
    message.header = plan.header
    if options.get("headers") and not elsewhere:
        broker.transport_class.check(message)
    outgoing = Outgoing(app, message, plan, elsewhere)
    if result.backend.is_async and not (result.ignored or hasattr(result.backend, "binding")):
        outgoing.listener = weakref.ref(result)
    if plan.awaited:
        # Only `apply_async` takes a lock, and it alone names the task's type.
        release = locks.releaser(options.get("task_type"), message.task_id, args, kwargs)
        outgoing.on_drop(result, release, is_in_chord=bool(options.get("chord")))
        transactions.wait(outgoing, plan.awaited)
        signals.deferred.emit(name, task_id=message.task_id, queue=message.queue)
    else:
        send_now([outgoing], lent)
    return result


def would_wait(task: Any) -> bool:
    """Whether a call of this task, made now, waits for the default database's commit."""
    opened = transactions.open_connections()
    return (
        waits_for_commit(task)
        and any(c.alias == DEFAULT_DB_ALIAS and c.in_atomic_block for c in opened)
        and not transactions.under_test_case(opened)
        and not plans.is_immediate.get()
    )


def _chosen_connection(options: dict[str, Any]) -> Connection | None:
    producer = options.get("producer") or options.get("publisher")
    return options.get("connection") or (producer and producer.connection)


def _other_broker(app: Celery, ours: Publisher, chosen: Connection | None) -> Connection | None:
    """A connection to the call's broker, if that is one which no relay knows."""
    if chosen is not None:
        if "safeguards_address" not in vars(chosen):  # Groups ask once for each member.
            chosen.safeguards_address = publisher.address_of(chosen)
        if chosen.safeguards_address != ours.address:
            return chosen
    if conf.has_step(app):
        return None
    # A second app, for another service. If none has the step, its module may not be imported.
    relayed = [publisher.for_callers(each).address for each in active_apps() if conf.has_step(each)]
    return ours.template if relayed and ours.address not in relayed else None
