"""The self-test: does each patch still take, and is each private name still there?"""

from collections.abc import Iterator

import amqp
from celery import _state
from celery.concurrency.asynpool import ResultHandler
from django.db import DEFAULT_DB_ALIAS, connections
from django.db.transaction import Atomic
from django.dispatch import Signal
from kombu import Connection, serialization
from kombu.transport import virtual

from celery_safeguards.compat import patches, recorder
from celery_safeguards.compat.django import TRANSACTION_METHODS
from celery_safeguards.utils.protocols import App


def failures(app: App) -> list[str]:
    """The name of each hook that no longer takes."""
    found = [name for patch in patches.ALL for name in patch.replaced()]
    if not recorder.can_record():
        found.append("Producer._publish")
    return found + [
        f"{label}.{name}"
        for label, owner, names in _private_names(app)
        for name in names.split()
        if not hasattr(owner, name)
    ]


def describe(names: list[str]) -> str:
    return (
        f"These hooks of celery_safeguards no longer take: {', '.join(names)}. Another package has "
        "replaced them, or a new release of Celery, kombu or Django has. Tasks may be unprotected."
    )


def _private_names(app: App) -> Iterator[tuple[str, object, str]]:
    yield "Celery", app, "_tasks"
    yield "celery._state", _state, "_get_active_apps _task_stack task_join_will_block"
    yield "ResultHandler", ResultHandler, "_recv_message"
    yield "Connection", Connection("memory://"), "_connection _default_channel _transport"
    yield "virtual.Channel", virtual.Channel, "_lookup"
    yield "serialization.registry", serialization.registry, "_decoders"
    yield "amqp.Message", amqp.Message, "_serialize_properties"
    yield "Signal", Signal, "_log_robust_failure"
    yield "Atomic", Atomic(None, True, False), "_from_testcase"
    hooks = "_commit run_on_commit run_and_clear_commit_hooks atomic_blocks commit_on_exit"
    yield "DatabaseWrapper", connections[DEFAULT_DB_ALIAS], " ".join([hooks, *TRANSACTION_METHODS])
