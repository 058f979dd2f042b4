"""A worker of today reads whatever any release has stored or queued."""

import json
import time
from base64 import b64decode

import pytest

from celery_safeguards import resume
from celery_safeguards.db.rows import State
from tests.formats import frozen
from tests.formats.writing import ARGUMENTS, ETA, OPTIONS, QUEUES
from tests.support.databases import STORED
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.corner,
    pytest.mark.deployment(**OPTIONS),
    pytest.mark.parametrize("version", frozen.VERSIONS),
]

#: By task id: what runs, whether it was a row or on a queue.
RUNS = {
    "plain": (ARGUMENTS, {"key": [1]}),
    "eta": (("late",), {}),
    "compressed": (("z" * 100,), {}),
    "binary": ((b"\0\xff",), {}),
    "chain": ((1,), {}),
    "chain-tail": (("echoed", 2), {}),
    "announced": ((3,), {}),
    "once": 1,
    "resumed": 1,
    "locking": 1,
    "parked": ("parked", True),
}


def microseconds_now():
    return time.time_ns() // 1000


def load_records(site, samples):
    site.run(frozen.insert, "revocation", samples["revocation"])
    recent = [row | {"started_at": microseconds_now()} for row in samples.get("start", ())]
    site.run(frozen.insert, "start", recent)
    for table in ("worker", "observation", "scope"):
        site.run(frozen.insert, table, samples.get(table, ()))
    for table in ("pause", "history"):  # The database numbers these.
        rows = [{k: v for k, v in row.items() if k != "id"} for row in samples.get(table, ())]
        site.run(frozen.insert, table, rows)


def assert_ran(site, runs):
    site.ledger.wait_for("ran", len(runs))
    for task_id, scope in {"backdated": "campaign:1", "revoked": "campaign:2"}.items():
        assert f"scope {scope!r} was revoked" in str(site.client.wait_for_state(task_id, "REVOKED"))
    ran = sorted((entry.task_id, entry.value) for entry in site.ledger.entries("ran"))
    assert ran == sorted((task_id, repr(value)) for task_id, value in runs.items())
    assert site.ledger.values("ran", "tenant", task_id="plain") == ["acme"]
    assert site.ledger.values("ran", "eta", task_id="eta") == [ETA.isoformat()]


@pytest.mark.parametrize("database", ["postgres", "sqlite"])
def test_rows(site, version, database):
    samples = frozen.read(version)
    load_records(site, samples)
    due = [row | {"due_at": row["due_at"] and 1} for row in samples["message"]]
    site.run(frozen.insert, "message", due)
    tracked = [row for row in due if row["state"] not in State.STORED]
    for row in tracked:
        shown = site.manage("safeguards", "show", row["task_id"], "--arguments").stdout
        assert (
            row["state"] in shown.replace("it was retried", "passed") and "unreadable" not in shown
        )
    site.manage("safeguards", "adopt")  # They were written for another broker.
    runs = RUNS | {"held": (("held",), {}), "missed": ("missed", True)}

    with (
        site.broker.redis.client() as broker,
        broker.pubsub(ignore_subscribe_messages=True) as events,
    ):
        events.psubscribe("*task.sent")
        worker = site.start_worker(pool="solo", queues=QUEUES)
        if not tracked:
            worker.wait_for_log("Skipped task once[once-started]: another copy of it has started")
        assert_ran(site, runs)
        event = json.loads(wait_until(events.get_message, "the companion event")["data"])
        assert json.loads(b64decode(event["body"]))["uuid"] == "announced"

    site.manage("safeguards", "replay", "failed")
    runs["failed"] = ("failed", True)
    assert_ran(site, runs)
    if tracked:
        assert "operator" in site.manage("safeguards", "status", "--scope=campaign:3").stdout
        site.run(lambda: resume("campaign:3"))
        assert_ran(site, runs | {"is-paused": 3})
    left = f"SELECT 1 FROM {STORED} WHERE task <> 'eventful'"
    wait_until(lambda: not site.database.execute(left), "nothing to be left")


def test_queued_messages(site, version):
    samples = frozen.read(version)
    load_records(site, samples)
    with site.broker.redis.client() as broker:
        for entry in samples["queued"]:
            broker.lpush(entry["properties"]["delivery_info"]["routing_key"], json.dumps(entry))
    site.client.send_task("scoped", 2, task_id="unstamped", queue="samples")

    site.start_worker(pool="solo", queues=QUEUES)

    assert_ran(site, RUNS | {"once-started": 2})  # The very copy that started, or one with no row.
    assert "it has no stamp" in str(site.client.wait_for_state("unstamped", "REVOKED"))


def test_a_heartbeat(site, version):
    [heartbeat] = frozen.read(version)["heartbeat"]
    alive_here = heartbeat | {"seen_at": 2 * microseconds_now(), "origin": ""}
    site.run(frozen.insert, "heartbeat", [alive_here])
    site.start_worker(release="old", pool="solo", queues=QUEUES, safeguards={"MAX_REQUEUES": 0})

    fits = site.client.send_task("novelty", 1, kwargs={"flag": True}, queue="missed")
    too_many = site.client.send_task("novelty", 1, True, queue="missed")
    other_queue = site.client.send_task("novelty", 1, queue="parked")

    site.client.wait_for_state(too_many, "FAILURE")
    site.client.wait_for_state(other_queue, "FAILURE")
    expected = {fits: "parked", too_many: "failed", other_queue: "failed"}
    query = f"SELECT task_id, state FROM {STORED}"
    wait_until(lambda: dict(site.database.execute(query)) == expected, f"the rows {expected}")
