"""A rolling deploy, on each pool, broker and database."""

import psutil
import pytest
from celery import VERSION

from tests.integration.deploy import tasks
from tests.integration.deploy.helpers import (
    PATIENT,
    assert_each_novelty_runs_once,
    run_known_task,
    send_novelties,
    wait_for_rows,
)

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards=PATIENT)

ONE_TASK_EACH = {"celery": {"worker_max_tasks_per_child": 1}}
SPAWN = {"celery": {"worker_pool_start_method": "spawn"}}
if VERSION < (5, 7):
    SPAWN = {"env": {"FORKED_BY_MULTIPROCESSING": "1"}}
HAS_QUORUM_QUEUES = VERSION >= (5, 5)


@pytest.mark.corner
@pytest.mark.parametrize(
    ("pool", "broker", "database", "options"),
    [
        ("prefork", "redis", "pool", ONE_TASK_EACH),
        ("prefork", "redis", "sqlite", ONE_TASK_EACH),
        # No new forks here. One made while kombu polls SQLite can hang, in stock Celery too.
        ("prefork", "sqlite", "sqlite", {}),
        ("prefork", "quorum" if HAS_QUORUM_QUEUES else "rabbitmq", "postgres", SPAWN),
        ("threads", "sqs", "psycopg2", {}),
        ("gevent", "rabbitmq", "postgres", {}),
        ("gevent", "redis", "pgbouncer", {}),
        ("solo", "redis", "mysql", {}),
    ],
)
def test_every_task_runs_once(site, pool, broker, database, options):
    old = site.start_worker(release="old", pool=pool, concurrency=2, **options)
    for batch in range(3):
        send_novelties(site, 4, start=4 * batch)
        site.client.send_task("count_items")
    wait_for_rows(site, parked=12)
    site.ledger.wait_for("items", 3, timeout=60)
    new = site.start_worker(pool=pool, concurrency=2, **options)
    assert_each_novelty_runs_once(site, 12)
    # On SQS, the last poll of a stopped worker hides a message until the visibility timeout.
    if broker != "sqs":
        assert old.stop() == 0  # What it had not acked would come back now.
        assert_each_novelty_runs_once(site, 12)
    assert "ERROR" not in old.logs() + new.logs()


@pytest.mark.corner
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_flood_is_parked_in_flat_memory_and_leaves_the_prefetch_as_it_was(site, broker):
    worker = site.start_worker(release="old")

    def flood(count):
        with site.client.app.producer_or_acquire() as producer:
            for _ in range(count):
                site.client.app.send_task(
                    "novelty", ["x" * 50_000], producer=producer, ignore_result=True
                )
        run_known_task(site)

    flood(500)  # Enough for full batches, whose buffers a process then keeps.
    wait_for_rows(site, parked=500)
    before = psutil.Process(worker.pid).memory_info().rss
    flood(1500)
    wait_for_rows(site, parked=2000)
    assert psutil.Process(worker.pid).memory_info().rss - before < 50 * 2**20
    site.ledger.wait_for("parked", 2000)
    run_known_task(site)
    [stats] = site.client.app.control.inspect(timeout=30, limit=1).stats().values()
    assert stats["prefetch_count"] == 4
