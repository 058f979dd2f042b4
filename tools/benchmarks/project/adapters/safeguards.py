import json
from functools import cache
from io import StringIO
from pathlib import Path
from time import sleep
from types import SimpleNamespace

from celery import group
from django.core.management import call_command
from django.db import connection, models, transaction

from celery_safeguards import pause, pending, resume, revoke, safe_task
from celery_safeguards.models import Revocation, StoredMessage
from celery_safeguards.relay import publisher
from celery_safeguards.relay.loop import Relay
from celery_safeguards.worker.retention import Retention
from tests.project.celery import app
from tools.benchmarks.project import starts
from tools.benchmarks.project.tasks import no_op, plain, stop_clock

DAY = 24 * 3600 * 10**6

unscoped = safe_task(name="unscoped")(no_op)
scoped = safe_task(name="scoped", scope="campaign:{serial}")(no_op)
in_one_scope = safe_task(name="in_one_scope", scope="everyone")(no_op)
once = safe_task(name="once", once=True)(no_op)
noted = safe_task(name="noted")(starts.note)
noted_scoped = safe_task(name="noted_scoped", scope="campaign:{serial}")(starts.note)
noted_late = safe_task(name="noted_late", acks_late=True)(starts.note)
hanging = safe_task(name="hanging", acks_late=True)(starts.note_and_hang)


def send_group(serials: range) -> None:
    group([unscoped.s(serial) for serial in serials]).delay()


def send_unknown(serial: int) -> None:
    app.send_task("unknown", [serial])


SENDERS = {
    "task": unscoped.delay,
    "scoped": scoped.delay,
    "in_one_scope": in_one_scope.delay,
    "once": once.delay,
    "noted": noted.delay,
    "noted_scoped": noted_scoped.delay,
    "noted_late": noted_late.delay,
    "hanging": hanging.delay,
    "undecorated": plain.delay,
    "delay_on_commit": plain.delay_on_commit,
    "unknown": send_unknown,
}


def waiting() -> int:
    return count_rows("waiting")


def unfinished() -> int:
    return StoredMessage.objects.exclude(state="succeeded").count()


def relay(count: int) -> None:
    while _relay().step() == 0:
        pass


@cache
def _relay() -> Relay:
    return Relay(app, "default", publisher.for_background(app.connection_for_write()))


def count_rows(state: str) -> int:
    return StoredMessage.objects.filter(namespace=app.main, state=state).count()


def set_paused(is_paused: bool) -> None:
    (pause if is_paused else resume)("everyone")


def count_pending() -> int:
    return pending("everyone")


def has_started() -> bool:
    """Whether a task that was paused has run since."""
    return StoredMessage.objects.filter(state="succeeded", paused_at__isnull=False).exists()


def report_so_far(path: str) -> dict[str, object]:
    """From a task at the back of the queue."""
    stop_clock.delay(path)
    while not Path(path).exists():
        sleep(0.01)
    return json.loads(Path(path).read_text())


def prune_ended() -> None:
    """A worker's own loop, until it would rest."""
    retention = Retention("default", app.main, SimpleNamespace(rank=0))
    while retention.step() == 0:
        pass


def command(*arguments: str) -> None:
    call_command("safeguards", *arguments, stdout=StringIO())


def count_scopes() -> int:
    return Revocation.objects.count()


def revoke_each(serials: range) -> None:
    for serial in serials:
        with transaction.atomic():
            revoke(f"campaign:{serial}")


def store_messages(count: int, state: str, days_ago: int = 0) -> None:
    """Copy the one stored message, as rows that failed or are held for a day or more."""
    due_at = "NULL" if state == "failed" else f"due_at + {DAY} + n"
    columns = {"id": "n", "task_id": "gen_random_uuid()", "owner": "NULL", "due_at": due_at}
    columns["created_at"] = f"created_at - {days_ago * DAY}"
    _copy_row(StoredMessage, count, state=f"'{state}'", **columns)


def store_ended(count: int, days_ago: int = 0) -> None:
    """Copy the one row, as those of tasks that have succeeded."""
    columns = {"id": "(random() * 4e18)::int8 + n", "task_id": "gen_random_uuid()", "claim": "n"}
    columns |= {"envelope": "''", "body": "''", "size": "0"}
    columns |= dict.fromkeys(["ended_at", "aged_from"], f"aged_from - {days_ago * DAY} - n")
    _copy_row(StoredMessage, count, state="'succeeded'", **columns)


def store_scopes(count: int) -> None:
    """Copy the one stored revocation, under other names."""
    _copy_row(Revocation, count, id="md5(n::text)", scope="'other:' || n", cutoff="cutoff - n")


def _copy_row(model: type[models.Model], count: int, **expressions: str) -> None:
    table = model._meta.db_table
    columns = [field.column for field in model._meta.concrete_fields]
    values = [expressions.get(column, column) for column in columns]
    with connection.cursor() as cursor:
        cursor.execute(
            f"INSERT INTO {table} ({', '.join(columns)}) "
            f"SELECT {', '.join(values)} FROM {table}, generate_series(1, {count:d}) AS n"
        )
        # Now, or PostgreSQL would do both in the middle of a round.
        cursor.execute(f"VACUUM ANALYZE {table}")
        cursor.execute("CHECKPOINT")
