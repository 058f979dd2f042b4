"""Has real producers and workers write one sample of everything that is stored or queued."""

import json
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from importlib import import_module
from unittest import mock
from uuid import UUID

from celery.utils import nodenames
from django.db import transaction
from django.utils.functional import SimpleLazyObject

from celery_safeguards import revoke
from tests.formats import frozen
from tests.support.waiting import wait_until

TASKS = "tests.formats.tasks"
# Not imported in pytest's own process, where other tests have tasks of the same names.
tasks = SimpleLazyObject(lambda: import_module(TASKS))

OPTIONS = {
    "tasks": [TASKS],
    "aliases": ["shop"],
    "celery": {"accept_content": ["json", "msgpack"], "task_routes": {"*": {"queue": "samples"}}},
}
QUEUES = ("samples", "started", "parked", "missed", "failed")
ETA = datetime(2020, 1, 2, 3, 4, 5, tzinfo=timezone.utc)
ARGUMENTS = ("Zoë\0", ETA, UUID(int=7), Decimal("1.10"), b"\xff")


def rows_at_commit(send):
    """In a producer: the rows of a transaction, just before they are published."""
    nodenames.gethostname = lambda: "producer"
    rows = []
    earlier = {row["id"] for row in frozen.select("message")}
    with transaction.atomic():
        transaction.on_commit(lambda: rows.extend(frozen.select("message")))
        send()
    return [row for row in rows if row["id"] not in earlier]


def send_from_another_database():
    with transaction.atomic("shop"):
        tasks.echo.apply_async([0], task_id="elsewhere", queue="unread", argsrepr="(hidden)")


def send_each_kind():
    tasks.echo.apply_async(
        ARGUMENTS, {"key": [1]}, task_id="plain", headers={"tenant": "acme"}, priority=0
    )
    tasks.echo.apply_async(["late"], task_id="eta", eta=ETA, expires=ETA.replace(year=2999))
    tasks.echo.apply_async(["z" * 100], task_id="compressed", compression="zlib")
    tasks.echo.apply_async([b"\0\xff"], task_id="binary", serializer="msgpack")
    (tasks.echo.s(1).set(task_id="chain") | tasks.echo.s(2).set(task_id="chain-tail")).delay()
    tasks.once.apply_async([1], task_id="once")
    tasks.once.apply_async([2], task_id="once-started", queue="started")
    tasks.scoped.apply_async([1], task_id="backdated")
    revoke("campaign:1")
    tasks.scoped.apply_async([1], task_id="resumed")
    tasks.locking.apply_async([1], task_id="locking")


def hold_one():
    day_before = (ETA - timedelta(days=1)).timestamp()
    with mock.patch("celery_safeguards.producer.holding.time", lambda: day_before):
        return rows_at_commit(lambda: tasks.echo.apply_async(["held"], task_id="held", eta=ETA))


def write(site):
    """Each table's rows, and under "queued" the entries of Redis's lists."""
    producer = site.start_producer(safeguards={"HOLD_AFTER": 60})
    announcer = site.start_producer(celery={"task_send_sent_event": True})

    def queued(queue):
        with site.broker.redis.client() as broker:
            return [json.loads(entry) for entry in reversed(broker.lrange(queue, 0, -1))]

    def stored(task_id, *states):
        def find():
            found = producer.run(frozen.select, "message")
            return [row for row in found if row["task_id"] == task_id and row["state"] in states]

        return wait_until(find, f"the row of {task_id}")

    rows = producer.run(rows_at_commit, send_each_kind)
    rows += announcer.run(rows_at_commit, lambda: tasks.echo.apply_async([3], task_id="announced"))
    rows += producer.run(rows_at_commit, lambda: tasks.scoped.apply_async([2], task_id="revoked"))
    producer.run(lambda: revoke("campaign:2", created_before=None))
    entries = queued("samples") + queued("started")

    capable = site.start_worker(pool="solo", queues=["started", "missed"])
    stored("once-started", "succeeded")
    rows = [row for row in rows if row["task_id"] != "once-started"]
    rows += stored("once-started", "succeeded")

    def meet(fate, **options):
        producer.run(
            lambda: tasks.eventful.apply_async(
                [fate], task_id=f"is-{fate}", queue="started", **options
            )
        )
        return stored(f"is-{fate}", fate)

    rows += meet("errored") + meet("revoked", expires=ETA) + meet("passed")
    rows += stored("is-passed", "queued")
    site.manage("safeguards", "pause", "campaign:3")
    producer.run(lambda: tasks.scoped.apply_async([3], task_id="is-paused", queue="started"))
    wait_until(lambda: stored("is-paused", "paused")[0]["worker"], "its scope to hold it")
    rows += (paused := stored("is-paused", "paused"))
    index = [r for r in producer.run(frozen.select, "scope") if r["row_id"] == paused[0]["id"]]
    observations = wait_until(
        lambda: [r for r in producer.run(frozen.select, "observation") if r["kind"] == "served"]
    )
    site.hold("running")
    rows += meet("running")
    records = producer.run(frozen.select, "worker")
    producer.run(send_from_another_database)
    entries += queued("unread")
    heartbeats = wait_until(lambda: producer.run(frozen.select, "heartbeat"), "a heartbeat")
    capable.kill()
    # Far ahead, so that it counts as alive however slow the machine is.
    site.database.execute("UPDATE celery_safeguards_heartbeat SET seen_at = seen_at * 2")
    rows += producer.run(hold_one)

    old = {"release": "old", "pool": "solo", "wait": False}
    patient = site.start_worker(
        queues=["parked", "missed"], safeguards={"REQUEUE_DELAY": 900}, **old
    )
    site.start_worker(queues=["failed"], safeguards={"MAX_REQUEUES": 0}, **old)
    for name in ("parked", "failed", "missed"):
        producer.run(
            lambda n: tasks.novelty.apply_async([n], {"flag": True}, task_id=n, queue=n), name
        )
        rows += stored(name, "parked", "failed")
    patient.kill()
    site.database.execute(
        "UPDATE celery_safeguards_message SET due_at = 0, in_doubt = TRUE WHERE task_id = 'parked'"
    )
    entries += wait_until(lambda: queued("parked"), "the requeue")

    return {
        "message": rows,
        "revocation": producer.run(frozen.select, "revocation"),
        "heartbeat": heartbeats,
        "worker": records,
        "observation": observations[:1],
        "pause": producer.run(frozen.select, "pause"),
        "scope": index,
        "history": [row | {"actor": "operator"} for row in producer.run(frozen.select, "history")],
        "queued": entries,
    }
