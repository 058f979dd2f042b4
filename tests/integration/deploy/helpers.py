"""Sending to a deployment, and looking at its table."""

from collections import Counter

from tests.support.databases import STORED
from tests.support.waiting import wait_until

PATIENT = {"REQUEUE_DELAY": 600}
HASTY = {"REQUEUE_DELAY": 0.1, "MAX_REQUEUES": 2}


def rows(site):
    """How many rows are in each state."""
    return Counter(state for (state,) in site.database.execute(f"SELECT state FROM {STORED}"))


def wait_for_rows(site, *, timeout=60, **expected):
    __tracebackhide__ = True
    wait_until(
        lambda: rows(site) == expected, f"rows {expected}", timeout=timeout, show=lambda: rows(site)
    )


def wait_for_heartbeats(site, count):
    statement = "SELECT COUNT(*) FROM celery_safeguards_heartbeat"
    wait_until(lambda: site.database.execute(statement)[0][0] == count)


def send_novelties(site, count, start=0):
    with site.client.app.producer_or_acquire() as producer:
        for number in range(start, start + count):
            site.client.app.send_task("novelty", [number], producer=producer, ignore_result=True)


def run_known_task(site, queue="celery"):
    """Once this returns, a worker has been given all that was sent to the queue before."""
    __tracebackhide__ = True
    task_id = site.client.send_task("note", queue=queue, ignore_result=True)
    site.ledger.wait_for("note", task_id=task_id, timeout=60)


def assert_each_novelty_runs_once(site, count):
    __tracebackhide__ = True
    site.ledger.wait_for("novelty", count, timeout=90)
    wait_for_rows(site)
    run_known_task(site)
    ran = sorted(site.ledger.values("novelty"))
    assert ran == list(range(count)), ran
