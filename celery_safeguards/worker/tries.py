"""A retry or a replacement has a row of its own, which proves that the try before it has run."""

from collections.abc import Sequence

from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Header
from celery_safeguards.models import StoredMessage


def with_next_try(database: Database, rows: Sequence[StoredMessage]) -> set[int]:
    """The ids of those rows that another follows."""
    followed = {
        token
        for task_ids in sql.chunks({row.task_id for row in rows})
        for token in database.run(_followed, task_ids)
    }
    return {row.id for row in rows if row.id in followed}


def _followed(connection: Connection, task_ids: Sequence[str]) -> list[int | None]:
    tries = StoredMessage.objects.using(connection.alias).filter(
        task_id__in=task_ids, marks__contains='"follows":'
    )
    return [Header.load(text).follows for text in tries.values_list("marks", flat=True)]
