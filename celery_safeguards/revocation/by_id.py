"""Celery's own `revoke`, which only live workers hear and which they forget, noted in the rows."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Any

from django.db import Error, connections

from celery_safeguards import conf, lifecycle
from celery_safeguards.compat.django import is_banned_by_test
from celery_safeguards.compat.patches import Method
from celery_safeguards.db import schema, sql, transactions
from celery_safeguards.db.connections import BANS_ON_QUERIES, CALL_TIMEOUT, Database
from celery_safeguards.db.sql import Connection
from celery_safeguards.relay import records
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.text import describe, printable


def revoke(
    stock: Method, control: Any, /, task_id: Any, destination: object = None, *a: Any, **kw: Any
) -> object:
    """`Control.revoke`. One that is meant for some workers only is left to them."""
    if not destination and not control.app.conf.task_always_eager:
        given = task_id if isinstance(task_id, list | tuple | set | frozenset) else [task_id]
        ids = [str(each) for each in given]
        note = partial(note_ids, conf.namespace(control.app), ids)
        unwritten = [each for each in transactions.watched() if any(map(each.holds, ids))]
        for transaction in unwritten:
            transaction.afterwards.append(note)
        note()
    return stock(control, task_id, destination, *a, **kw)


def note_ids(namespace: str, task_ids: Sequence[str]) -> None:
    records.flush_all()
    for alias in schema.aliases():
        if is_banned_by_test(connections[alias]):
            continue
        database = Database(alias, timeout=CALL_TIMEOUT, outlives_rollback=True)
        try:
            for some in sql.chunks(map(printable, task_ids)):
                database.run(_note_if_migrated, namespace, some)
        except (Error, *BANS_ON_QUERIES) as error:
            raise_if_interrupt(error)
            template = "Cannot note a revoked id in database %r (%s). Only live workers know of it."
            log.once(logging.ERROR, (alias, "revoked id"), template, alias, describe(error))


def _note_if_migrated(connection: Connection, namespace: str, task_ids: Sequence[str]) -> None:
    if schema.is_ready(connection):
        lifecycle.revoke_ids(connection, namespace, task_ids)
