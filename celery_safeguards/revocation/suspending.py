"""Putting a task of a paused scope in the table, just before its body would have begun."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

from celery_safeguards import claim, lifecycle, signals
from celery_safeguards.claim import Claim, Paused, SentBack
from celery_safeguards.db import pauses, scope_index, sql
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
    request = task.request
    if request.is_eager:
        headers = {**(request.headers or {}), HEADER: header.dump()}
        again = task.signature_from_request(headers=headers)
        pausing.eager_calls.append(again.apply)
    else:
        store(task, header, scopes, paused_scope)
    queue = (request.delivery_info or {}).get("routing_key") or ""
    signals.suspended.emit(
        task.name, task_id=request.id, queue=queue, reason=pauses.reason(paused_scope)
    )
    raise Paused


def store(task: Task, header: Header, scopes: Sequence[str], paused_scope: str) -> None:
    asked = claim.current.get()
    if (received := asked.message if asked else claim.untracked.get() or message_of(task)) is None:
        raise SentBack
    message = replace(received, header=replace(header, token=received.header.token))
    if asked is None and claim.give_token(message.header):  # This worker has no bootstep.
        asked = Claim(message)
    row = lifecycle.paused_row(random_id(), message, paused_scope)
    environment = Environment(task.app)

    def write(connection: Connection) -> None:
        with sql.transaction(connection):
            if asked is None:
                environment.store(connection, [row])
            elif not lifecycle.keep(
                connection, environment.namespace, environment.origin(connection), asked, row
            ):
                return  # Another copy has started.
            row_id = asked.row_id if asked else row.id
            scope_index.add(connection, environment.namespace, {row_id or 0: scopes})

    # With no time-out: stored late and also sent back, one that is not tracked would run twice.
    Database(asked.alias if asked else None, outlives_rollback=True).run(write)
