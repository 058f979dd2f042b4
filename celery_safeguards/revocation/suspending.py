"""Putting a task of a paused scope in the table, just before its body would have begun."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from celery_safeguards import claim, lifecycle, signals
from celery_safeguards.claim import Claim, Paused, SentBack
from celery_safeguards.db import pauses, scope_index, sql, starts
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import HEADER, Header
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.revocation import pausing
from celery_safeguards.revocation.sending_back import message_of
from celery_safeguards.utils.protocols import Task


def suspend(task: Task, header: Header, scopes: Sequence[str], paused_scope: str) -> NoReturn:
    """Store the running task's message with this header. It waits for each of `scopes`.

    Raises `Ignore`, or the error of a database that is away.
    """
    request, paused = task.request, Paused()
    if request.is_eager:
        headers = {**(request.headers or {}), HEADER: header.dump()}
        again = task.signature_from_request(headers=headers)
        pausing.eager_calls.append((scopes, lambda: paused.on_resume(again.apply)))
    else:
        store(task, header, scopes, paused_scope)
    queue = claim.queue_of(request)
    signals.suspended.emit(
        task.name, task_id=request.id, queue=queue, reason=pauses.reason(paused_scope)
    )
    raise paused


def store(task: Task, header: Header, scopes: Sequence[str], paused_scope: str) -> None:
    asked = claim.current.get()
    if (received := asked.message if asked else claim.untracked.get() or message_of(task)) is None:
        raise SentBack
    message = replace(received, header=replace(header, token=received.header.token))
    claim.give_token(message.header)
    row = lifecycle.paused_row(random_id(), message, paused_scope)
    environment, own = Environment(task.app), asked or Claim(row.message)

    def write(connection: Connection) -> None:
        namespace, origin = environment.namespace, environment.origin(connection)
        with sql.transaction(connection):
            if not lifecycle.keep(connection, namespace, origin, own, row) or own.row_id is None:
                return  # Another copy has started.
            if header.scopes is None:  # A map, which waits for the scopes of its items.
                scope_index.remove(connection, [own.row_id])
                scope_index.add(connection, namespace, {own.row_id: scopes})
            if header.once is not None:  # A worker of release 0.1 would take it for a copy.
                starts.forget(connection, header.once)

    # With no time-out: stored late and also sent back, one that was not tracked would run twice.
    Database(own.alias, outlives_rollback=True).run(write)
