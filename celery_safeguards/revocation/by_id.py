"""Celery's own `revoke`, which only live workers hear and which they forget, noted in the rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from django.db import connections

from celery_safeguards import conf
from celery_safeguards.compat.django import is_tests_own
from celery_safeguards.compat.patches import Method
from celery_safeguards.db import schema, transactions
from celery_safeguards.relay import records


def revoke(
    stock: Method, control: Any, /, task_id: Any, destination: object = None, *a: Any, **kw: Any
) -> object:
    """`Control.revoke`. One that is meant for some workers only is left to them."""
    if not destination and not control.app.conf.task_always_eager:
        given = task_id if isinstance(task_id, list | tuple | set | frozenset) else [task_id]
        ids = [str(each) for each in given]
        note = partial(note_ids, conf.namespace(control.app), ids)
        for transaction in transactions.watched():
            if any(map(transaction.holds, ids)):  # Its row is written at the commit.
                transaction.afterwards.append(note)
        note()
    return stock(control, task_id, destination, *a, **kw)


def note_ids(namespace: str, task_ids: Sequence[str]) -> None:
    if not transactions.under_test_case():
        for alias in schema.aliases():
            if not is_tests_own(connections[alias]):
                records.of(alias).add_revoked(namespace, task_ids)
