"""`send_task` with the safeguards. Every way of calling a task comes through it."""

import logging
from contextlib import AbstractContextManager
from functools import partial

from django.db import connections
from kombu import Connection

from celery_safeguards import conf, routing, signals
from celery_safeguards.compat import recorder
from celery_safeguards.compat.celery import active_apps
from celery_safeguards.compat.django import is_tests_own
from celery_safeguards.compat.patches import Method
from celery_safeguards.contrib import locks
from celery_safeguards.db import transactions
from celery_safeguards.message import HEADER
from celery_safeguards.policy import find_task
from celery_safeguards.producer import plans, results
from celery_safeguards.producer.outbox import PendingMessage, send_now
from celery_safeguards.relay import publisher
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import App, Args, Kwargs, Options
from celery_safeguards.utils.text import printable


def immediately() -> AbstractContextManager[None]:
    """Tasks sent inside this block do not wait for the commit, and a rollback leaves them sent."""
    return setting(plans.is_immediate, True)


def send_task(
    stock: Method, app: App, name: str, args: Args | None, kwargs: Kwargs | None, options: Options
) -> object:
    """Plan the call, let Celery build its message, and send that now or at the commit."""
    send = partial(stock, app, name, args, kwargs)
    task = options.get("task_type") or find_task(app, name)
    plan = plans.plan(app, task, name, args, kwargs, options)
    if plan is None:
        if HEADER in (options.get("headers") or ()):  # A retry's, or passed on by its parent.
            options["headers"] = {k: v for k, v in options["headers"].items() if k != HEADER}
        return send(**options)

    if plan.needs_stamp and not plan.awaited:
        plan.header.stamp = plans.read_stamp()
    broker, lent = publisher.for_callers(app), _chosen_connection(options)
    elsewhere = _other_broker(app, broker, lent)
    if plan.policy is None or (elsewhere and not plan.awaited):
        plan.header.add_to(options)
        return send(**options)

    message, result, its_own = recorder.record(send, app, name, broker.template, options)
    if message is None:
        template = "A %s task has no safeguard: its app's amqp_cls did not publish it with kombu."
        log.once(logging.ERROR, (name, "escaped"), template, printable(name))
        return result
    if its_own:
        elsewhere = _other_broker(app, broker, its_own)
    message.header = plan.header
    if options.get("headers") and not elsewhere:
        broker.transport_class.check(message)
    if plan.is_tracked and (
        elsewhere or _is_in_test(broker) or routing.broadcasts(app, message.exchange)
    ):
        plan.is_tracked = False
    pending = PendingMessage(app, message, result, plan, elsewhere)
    if plan.awaited:
        # Only `apply_async` takes a lock, and it alone names the task's type.
        pending.release_lock = locks.releaser(options.get("task_type"), result.id, args, kwargs)
        pending.is_in_chord = bool(options.get("chord"))
        results.guard_waits()
        transactions.wait(pending, plan.awaited)
        signals.deferred.emit(name, task_id=message.task_id, queue=message.queue)
    else:
        send_now([pending], lent)
    return result


def _is_in_test(broker: Publisher) -> bool:
    """A thread of ours would lock its tables, or write to the real database after it has ended."""
    return broker.is_in_memory or is_tests_own(connections[conf.settings().database])


def _chosen_connection(options: Options) -> Connection | None:
    producer = options.get("producer") or options.get("publisher")
    return options.get("connection") or (producer and producer.connection)


def _other_broker(app: App, ours: Publisher, chosen: Connection | None) -> Connection | None:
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
