"""The database, the result backend or the broker goes away while tasks are being kept."""

import contextlib

import psycopg
import pytest
from celery import VERSION

from tests.integration.deploy import pauses, tasks
from tests.integration.deploy.helpers import (
    PATIENT,
    assert_each_novelty_runs_once,
    rows,
    run_known_task,
    send_novelties,
    wait_for_rows,
)
from tests.support.proxy import Proxy
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards=PATIENT)

FIXED_WINDOW = "quorum" if VERSION >= (5, 5) else "rabbitmq"


@pytest.mark.deployment(proxied=["database"])
@pytest.mark.parametrize(
    ("fault", "broker", "pool"),
    [
        ("refuse", "redis", "prefork"),
        ("stall", FIXED_WINDOW, "prefork"),
        ("stall", "rabbitmq", "gevent"),
    ],
)
def test_a_worker_goes_on_without_its_database(site, fault, broker, pool):
    worker = site.start_worker(release="old", pool=pool)
    send_novelties(site, 1)
    site.ledger.wait_for("parked")
    getattr(site.database.proxy, fault)()
    send_novelties(site, 29, start=1)
    run_known_task(site)
    assert worker.ping(timeout=20)
    worker.wait_for_log("go back on their queue")
    assert rows(site) == {"parked": 1}

    site.database.proxy.restore()
    wait_for_rows(site, parked=30)
    assert worker.logs().count("go back on their queue") == 1
    assert worker.stop() == 0
    site.start_worker()
    assert_each_novelty_runs_once(site, 30)


@pytest.mark.deployment(proxied=["database"])
@pytest.mark.parametrize("database", ["psycopg2", "mysql"])
def test_a_driver_that_does_not_yield_does_not_freeze_a_gevent_worker(site, database):
    worker = site.start_worker(release="old", pool="gevent")
    send_novelties(site, 1)
    site.ledger.wait_for("parked")
    site.database.proxy.stall()
    send_novelties(site, 1, start=1)
    worker.wait_for_log("go back on their queue", timeout=20)
    run_known_task(site)
    assert worker.ping(timeout=20)
    site.database.proxy.cut()
    site.database.proxy.restore()
    wait_for_rows(site, parked=2)
    assert worker.stop() == 0
    assert "Traceback" not in worker.logs()


@pytest.mark.deployment(tasks=[tasks, pauses], broker=FIXED_WINDOW)
def test_a_write_that_hangs_does_not_keep_the_whole_prefetch_window(site):
    one_at_a_time = {"worker_prefetch_multiplier": 1}
    worker = site.start_worker(release="old", celery=one_at_a_time)
    with site.hold("after BEGIN") as write:
        send_novelties(site, 1)
        write.wait_for_arrival()
        run_known_task(site)
    wait_for_rows(site, parked=1)
    assert worker.stop() == 0
    site.start_worker()
    assert_each_novelty_runs_once(site, 1)


@pytest.mark.deployment(migrated=False)
def test_a_worker_goes_on_before_the_migration(site):
    worker = site.start_worker(release="old")
    send_novelties(site, 10)
    run_known_task(site)
    assert worker.ping(timeout=20)
    worker.wait_for_log("manage.py migrate celery_safeguards")
    site.manage("migrate")
    wait_for_rows(site, parked=10)
    worker.kill()
    site.start_worker()
    assert_each_novelty_runs_once(site, 10)


@pytest.mark.deployment(proxied=["database"])
def test_a_new_worker_gets_its_tasks_even_with_the_database_down(site):
    site.database.proxy.refuse()
    old = site.start_worker(release="old")
    send_novelties(site, 1)
    old.wait_for_log("go back on their queue")
    site.start_worker()
    site.ledger.wait_for("novelty", timeout=60)


@pytest.mark.deployment(hangs=["database"])
def test_a_table_locked_by_a_migration_does_not_stop_a_warm_shutdown(site):
    worker = site.start_worker(release="old")
    address = site.database.settings()["default"]
    with psycopg.connect(
        host=address["HOST"], port=address["PORT"], user=address["USER"], dbname=address["NAME"]
    ) as migration:
        migration.execute("LOCK TABLE celery_safeguards_message")
        send_novelties(site, 10)
        run_known_task(site)
        assert worker.stop() == 0
    site.start_worker()
    assert_each_novelty_runs_once(site, 10)


@pytest.mark.deployment(broker="rabbitmq", safeguards={"MAX_REQUEUES": 0, "RETIRED": ["gone"]})
@pytest.mark.parametrize("fault", ["refuse", "stall"])
@pytest.mark.deployment(hangs=["broker"])
def test_an_ending_waits_for_the_result_backend(site, fault):
    with contextlib.closing(Proxy(site.broker.redis.port)) as proxy:
        url = f"redis://127.0.0.1:{proxy.port}/0"
        worker = site.start_worker(release="old", celery={"result_backend": url})
        getattr(proxy, fault)()
        unknown, retired = site.client.send_task("novelty"), site.client.send_task("gone")
        site.client.send_task("novelty", countdown=600)
        worker.wait_for_log("The ending of tasks is held up")
        assert rows(site) == {"parked": 1}
        proxy.restore()
        site.client.wait_for_state(unknown, "FAILURE")
        site.client.wait_for_state(retired, "REVOKED")
        site.ledger.wait_for("task_unknown")
        assert rows(site) == {"parked": 1, "failed": 1}


@pytest.mark.corner
@pytest.mark.deployment(
    tasks=[tasks, pauses],
    proxied=["broker"],
    celery={"broker_transport_options": {"visibility_timeout": 1}},
)
@pytest.mark.parametrize("broker", ["redis", FIXED_WINDOW])
def test_a_reconnect_between_store_and_ack_loses_nothing(site, broker):
    worker = site.start_worker(release="old")
    with site.hold("before ack") as gate:
        send_novelties(site, 1)
        gate.wait_for_arrival()
        send_novelties(site, 2, start=1)
        # On Redis, a cut loses the message that is on the wire, with or without us.
        run_known_task(site)
        site.broker.proxy.cut()
        worker.wait_for_log("Connection to broker lost")
    worker.wait_for_log("Connected to", count=2)
    send_novelties(site, 2, start=3)
    run_known_task(site)
    wait_until(lambda: len(set(site.ledger.values("parked", "task_id"))) == 5)
    assert rows(site) == {"parked": 5}
    assert worker.stop() == 0
    site.start_worker()
    wait_until(lambda: set(site.ledger.values("novelty")) == set(range(5)))
