"""A cutoff holds wherever the task waits, and whichever worker gets it."""

import pytest
from django.db import transaction

from celery_safeguards import revoke
from tests.integration.revocation import new_tasks, tasks
from tests.integration.revocation.running import drain
from tests.integration.revocation.tasks import send
from tests.project.probes import die
from tests.support.databases import STORED
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


def states(site):
    rows = site.database.execute(f"SELECT state FROM {STORED}")
    return sorted(row[0] for row in rows)


@pytest.mark.parametrize(("database", "broker"), [("postgres", "redis"), ("mysql", "rabbitmq")])
def test_it_holds_for_prefetched_and_eta_tasks_and_across_restarts(site, database, broker):
    worker = site.start_worker("--prefetch-multiplier=10")
    with site.hold("note") as gate:
        site.client.send_task("note")
        gate.wait_for_arrival()
        taken = site.run(lambda: [send.delay(1, "x"), send.apply_async((1, "x"), countdown=1)])
        for task_id in taken:
            worker.wait_for_log(f"[{task_id}] received")
        queued = site.run(lambda: send.apply_async((1, "x"), queue="later"))
        site.run(revoke, "campaign:1")
    for task_id in taken:
        site.client.wait_for_state(task_id, "REVOKED")
    worker.kill()

    # More than the 50,000 that a stock worker remembers.
    count = 50_001 if database == "postgres" else 1
    site.run(lambda: revoke(*(f"campaign:other {number}" for number in range(count))))
    site.run(lambda: send.delay(1, "resumed"))
    site.start_worker(queues=["celery", "later"])
    site.client.wait_for_state(queued, "REVOKED")
    assert drain(site) == ["resumed"]


@pytest.mark.deployment(safeguards={"HOLD_AFTER": 5, "RELAY_AFTER": 600, "REQUEUE_DELAY": 600})
def test_it_holds_for_held_parked_and_unrelayed_tasks(site):
    site.start_worker(release="old")
    wait_until(lambda: site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat"))
    producer = site.start_producer(tasks=[tasks, new_tasks])

    def enqueue_and_die():
        for campaign_id in (1, 2):
            new_tasks.novelty.delay(campaign_id, f"parked {campaign_id}")
        with transaction.atomic():
            transaction.on_commit(die)
            for campaign_id in (1, 2):
                send.delay(campaign_id, f"unrelayed {campaign_id}")

    with pytest.raises(ProducerDied):
        producer.run(enqueue_and_die)
    wait_until(lambda: states(site) == ["parked"] * 2 + ["waiting"] * 2)
    revoked = site.database.execute(f"SELECT task_id FROM {STORED} WHERE marks LIKE '%campaign:1%'")
    held = site.run(lambda: send.apply_async((1, "held"), countdown=7))
    assert states(site).count("held") == 1
    site.run(revoke, "campaign:1")

    site.start_worker(tasks=[tasks, new_tasks])
    site.database.execute("UPDATE celery_safeguards_message SET due_at = 0 WHERE state = 'waiting'")
    assert len(revoked) == 2
    for task_id in [held, *(row[0] for row in revoked)]:
        site.client.wait_for_state(task_id, "REVOKED", timeout=90)
    site.ledger.wait_for("sent", 2, timeout=90)
    assert sorted(site.ledger.values("sent")) == ["parked 2", "unrelayed 2"]


@pytest.mark.corner
@pytest.mark.parametrize(
    "worker",
    [
        {"bootstep": False},
        {"release": "old"},
        {"pool": "gevent"},
        {"pool": "threads"},
        {"celery": {"worker_pool_start_method": "spawn"}},
        {"celery": {"task_protocol": 1}},
    ],
    ids=["no bootstep", "release without the scope", "gevent", "threads", "spawn", "protocol 1"],
)
def test_every_kind_of_worker_honours_it(site, worker):
    @site.start_producer(celery=worker.get("celery", {})).run
    def task_ids():
        skipped = tasks.newly_scoped.delay(1, "before")
        revoke("campaign:1")
        return skipped, tasks.newly_scoped.delay(1, "after")

    site.start_worker(**worker)
    site.client.wait_for_state(task_ids[0], "REVOKED")
    site.client.wait_for_state(task_ids[1], "SUCCESS")
    assert site.ledger.values("sent") == ["after"]
