"""Stock Celery, with the least that any durable design adds to it. It gives no guarantee."""

from functools import cache

import psycopg
from celery import shared_task
from django.db import connection, transaction

from tests.project.celery import app
from tools.benchmarks.project.tasks import no_op, plain

#: About as long as a task's message.
MESSAGE = "x" * 1000


@cache
def _own_connection() -> psycopg.Connection:
    """With a table that has one index, and a row for `claimed` to change."""
    own = psycopg.connect(**{**connection.get_connection_params(), "cursor_factory": None})
    own.autocommit, own.prepare_threshold = True, 0
    own.execute("CREATE TABLE IF NOT EXISTS floor (id serial PRIMARY KEY, body text, claim int)")
    own.execute("INSERT INTO floor (body) VALUES (%s)", [MESSAGE])
    own.execute("SET synchronous_commit = off")
    return own


@shared_task(name="claimed")
def claimed(serial: int) -> None:
    _own_connection().execute("UPDATE floor SET claim = %s WHERE id = 1", [serial])
    no_op(serial)


def send_with_row(serial: int) -> None:
    _own_connection()
    with connection.cursor() as cursor:
        cursor.execute("SAVEPOINT floor")
        cursor.execute("INSERT INTO floor (body) VALUES (%s)", [MESSAGE])
    plain.delay_on_commit(serial)


def send_group(serials: range) -> None:
    """No row at all: only kombu's batch."""

    def publish() -> None:
        with app.producer_or_acquire() as producer, producer.batch():
            for serial in serials:
                plain.apply_async([serial], producer=producer)

    transaction.on_commit(publish)


SENDERS = {"task": send_with_row, "claimed": claimed.delay}


def waiting() -> int:
    return 0
