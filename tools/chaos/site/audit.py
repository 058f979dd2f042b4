"""The evidence: each call is a row of its caller's transaction, and each run a line of the ledger.

A campaign's *epoch* is the number of times that it has been stopped or cancelled. Its row lock puts
those in order, so the checker can tell what a stop covers without any stamp or cutoff.
"""

import os
import random
import time
from functools import partial, wraps
from pathlib import Path
from uuid import uuid4

from celery import Task, current_task
from celery.exceptions import Ignore, Retry
from celery.signals import task_prerun, worker_init, worker_ready
from django.db import connection, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from kombu.transport import pyamqp, virtual
from mysite import app

import celery_safeguards
from celery_safeguards import signals
from tests.support.ledger import Ledger
from tools.chaos.evidence import CLEAN_UP, PREVIEW, SHARED, TABLE

#: Seconds before `task_prerun` at which the cutoff may have been read, with the claim.
CHECKED_WITHIN = 0.02
#: This share of the tasks is slow, so that a kill can find one in its body.
SLOW_SHARE, SLOW_SECONDS = 0.03, 0.08
#: This share of the sends goes to the shared queue.
SHARED_SHARE = 0.05 if os.environ["CHAOS_MIXED"] else 0

DIRECTORY = Path(os.environ["CAMPAIGNS_DATA_DIR"])
FOREIGN, WORKER = os.environ.get("CHAOS_FOREIGN"), os.environ.get("CHAOS_WORKER")

record = partial(Ledger(DIRECTORY / "ledger").record, life=os.environ.get("CHAOS_LIFE"))


class Audited(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        name = self.name.rpartition(".")[2]
        campaign = int(str(args[0]).removeprefix("campaign:"))
        if options.get("retries"):
            is_shared = self.request.chaos["is_shared"]
        elif is_shared := name.startswith("send_") and random.random() < SHARED_SHARE:
            options["queue"] = SHARED
        call = {
            "call": uuid4().hex,
            "task_id": options.setdefault("task_id", str(uuid4())),
            "name": name,
            "campaign": campaign,
            "epoch": None if name == PREVIEW else _epoch(campaign),
            "is_shared": is_shared,
        }
        is_atomic = connection.in_atomic_block
        header = {**call, "is_atomic": is_atomic, "is_from_foreign": bool(FOREIGN)}
        options["headers"] = {**(options.get("headers") or {}), "chaos": header}
        if is_atomic:
            _write(call)
        if name == CLEAN_UP and not current_task:
            transaction.on_commit(partial(record, "stopped", call=call["call"]))
            options["countdown"] = random.choice([None, 0.1, 1])  # Often after the next start.
        result = super().apply_async(args, kwargs, **options)
        if not is_atomic:
            record("accepted", **call)
        return result

    def __call__(self, *args, **kwargs):
        request, run = self.request, uuid4().hex
        facts = {"worker": WORKER, "is_foreign": bool(FOREIGN), "acks_late": self.acks_late}
        record("started", **request.chaos, **facts, run=run, taken_at=request.taken_at)
        ended = partial(record, "ended", run=run, call=request.chaos["call"])
        if random.random() < SLOW_SHARE:
            record("lingering")
            time.sleep(SLOW_SECONDS)
        try:
            result = super().__call__(*args, **kwargs)
        except celery_safeguards.Skip:
            ended(outcome="skipped")
            raise
        except Exception as error:
            connection.close()  # It may be broken, and would be used again.
            ended(outcome="retried" if isinstance(error, Retry) else "raised", error=repr(error))
            raise
        ended(outcome="returned")
        return result


def install() -> None:
    app.Task = Audited
    if FOREIGN == "0.1":  # The app's code is the same on every worker.
        celery_safeguards.Skip = Ignore
    else:
        celery_safeguards.pause = partial(_pause, celery_safeguards.pause)
        celery_safeguards.resume = partial(_resume, celery_safeguards.resume)
    if os.environ.get("CHAOS_RELEASE") == "old":
        worker_init.connect(_forget_a_task)
    task_prerun.connect(_note_time)
    worker_ready.connect(_note_ready)
    signals.skipped.connect(_note_skip)
    signals.given_up.connect(_note_giving_up)
    if os.environ["CHAOS_ENGINE"] == "mysql":
        BaseDatabaseWrapper._commit = _noting_commits(BaseDatabaseWrapper._commit)
    for channel in (pyamqp.Channel, virtual.Channel):
        channel.prepare_message = _noting_publications(channel.prepare_message)
        channel.message_to_python = _noting_deliveries(channel.message_to_python)


def _write(call: dict[str, object]) -> None:
    with connection.cursor() as cursor:
        cursor.execute(f"INSERT INTO {TABLE} VALUES (%s, %s, %s, %s, %s, %s)", [*call.values()])
    if connection.vendor == "mysql":
        connection.chaos_calls = [*getattr(connection, "chaos_calls", ()), call["call"]]


def _pause(pause, scope: str) -> None:
    pause(scope)
    transaction.on_commit(partial(record, "paused", scope=scope, locked_at=time.time()))


def _resume(resume, scope: str) -> None:
    record("resuming", scope=scope)
    resume(scope)


def _epoch(campaign: int) -> int:
    if current_task:  # A child or a retry belongs to its origin's epoch.
        return current_task.request.chaos["epoch"]
    with connection.cursor() as cursor:
        cursor.execute(
            f"SELECT count(*) FROM {TABLE} WHERE name = '{CLEAN_UP}' AND campaign = %s", [campaign]
        )
        return cursor.fetchone()[0]


def _forget_a_task(**_) -> None:
    """One of the rarer ones, or parking would take most of the machine."""
    app.tasks.unregister("campaigns.tasks.schedule_sends")


def _note_time(task, **_) -> None:
    task.request.taken_at = time.time() - CHECKED_WITHIN


def _note_ready(**_) -> None:
    (DIRECTORY / f"{os.getpid()}.ready").touch()


def _note_skip(task_id, cause, **_) -> None:
    record("skipped", task_id=task_id, cause=cause)


def _note_giving_up(task_id, reason, **_) -> None:
    record("given up", task_id=task_id, reason=reason)


def _noting_commits(commit):
    @wraps(commit)
    def note_and_commit(self):
        if calls := vars(self).pop("chaos_calls", None):
            record("committing", calls=calls)
        return commit(self)

    return note_and_commit


def _noting_publications(prepare_message):
    @wraps(prepare_message)
    def prepare(channel, body, priority, content_type, content_encoding, headers, properties):
        if call := (headers or {}).get("chaos"):
            record("published", call=call["call"])
        return prepare_message(
            channel, body, priority, content_type, content_encoding, headers, properties
        )

    return prepare


def _noting_deliveries(message_to_python):
    @wraps(message_to_python)
    def receive(channel, raw_message):
        message = message_to_python(channel, raw_message)
        if call := message.headers.get("chaos"):
            record("delivered", call=call["call"], worker=WORKER)
        return message

    return receive
