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
from celery.exceptions import Retry
from celery.signals import task_prerun
from django.db import connection, transaction
from kombu.transport import pyamqp, virtual
from mysite import app

import celery_safeguards
from celery_safeguards import Skip, signals
from tests.support.ledger import Ledger
from tools.chaos.evidence import CLEAN_UP, PREVIEW, TABLE

#: Seconds before `task_prerun` at which the cutoff may have been read, with the claim.
CHECKED_WITHIN = 0.02

record = Ledger(Path(os.environ["CAMPAIGNS_DATA_DIR"]) / "ledger").record


class Audited(Task):
    def apply_async(self, args=None, kwargs=None, **options):
        name = self.name.rpartition(".")[2]
        campaign = int(str(args[0]).removeprefix("campaign:"))
        call = {
            "call": uuid4().hex,
            "task_id": options.setdefault("task_id", str(uuid4())),
            "name": name,
            "campaign": campaign,
            "epoch": None if name == PREVIEW else _epoch(campaign),
        }
        is_atomic = connection.in_atomic_block
        options["headers"] = {"chaos": {**call, "is_atomic": is_atomic}}
        if is_atomic:
            with connection.cursor() as cursor:
                cursor.execute(f"INSERT INTO {TABLE} VALUES (%s, %s, %s, %s, %s)", [*call.values()])
        if name == CLEAN_UP and not current_task:
            transaction.on_commit(partial(record, "stopped", call=call["call"]))
            options["countdown"] = random.choice([None, 0.1, 1])  # Often after the next start.
        result = super().apply_async(args, kwargs, **options)
        if not is_atomic:
            record("accepted", **call)
        return result

    def __call__(self, *args, **kwargs):
        request = self.request
        record("started", **request.chaos, taken_at=request.taken_at)
        try:
            result = super().__call__(*args, **kwargs)
        except Skip:
            record("finished", call=request.chaos["call"])
            raise
        except Exception as error:
            connection.close()  # It may be broken, and would be used again.
            outcome = "retried" if isinstance(error, Retry) else "failed"
            record(outcome, call=request.chaos["call"], error=repr(error))
            raise
        record("finished", call=request.chaos["call"])
        return result


def install() -> None:
    app.Task = Audited
    celery_safeguards.pause = partial(_pause, celery_safeguards.pause)
    celery_safeguards.resume = partial(_resume, celery_safeguards.resume)
    task_prerun.connect(_note_time)
    signals.skipped.connect(_note_skip)
    signals.given_up.connect(_note_giving_up)
    pyamqp.Channel.prepare_message = _told_apart(pyamqp.Channel.prepare_message)
    for channel in (pyamqp.Channel, virtual.Channel):
        channel.message_to_python = _noting_deliveries(channel.message_to_python)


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


def _note_time(task, **_) -> None:
    task.request.taken_at = time.time() - CHECKED_WITHIN


def _note_skip(task_id, cause, **_) -> None:
    record("skipped", task_id=task_id, cause=cause)


def _note_giving_up(task_id, reason, **_) -> None:
    record("given up", task_id=task_id, reason=reason)


def _told_apart(prepare_message):
    """Name each publication, as kombu's delivery tag does on Redis. A redelivery keeps the name."""

    @wraps(prepare_message)
    def prepare(channel, *args, **kwargs):
        message = prepare_message(channel, *args, **kwargs)
        headers = message.properties.get("application_headers") or {}
        message.properties["application_headers"] = {**headers, "publication": uuid4().hex}
        return message

    return prepare


def _noting_deliveries(message_to_python):
    @wraps(message_to_python)
    def receive(channel, raw_message):
        message = message_to_python(channel, raw_message)
        if call := message.headers.get("chaos"):
            call["publication"] = message.headers.get("publication") or message.delivery_tag
            # A worker may park this delivery or put it back. What comes of that has its origin.
            call.setdefault("origin", call["publication"])
            record("delivered", publication=call["publication"])
        return message

    return receive
