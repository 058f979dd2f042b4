"""While its cutoff cannot be read, a task neither fails nor runs."""

import pytest
from celery import chain
from django.db import transaction

from celery_safeguards import revoke
from tests.integration.revocation import tasks
from tests.integration.revocation.running import drain
from tests.integration.revocation.tasks import describe_request, send
from tests.integration.stock import tasks as stock_tasks
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.corner,
    pytest.mark.deployment(tasks=[tasks], proxied=["database"], safeguards={"REQUEUE_DELAY": 1}),
]


@pytest.mark.parametrize(
    ("database", "broker", "pool", "extras"),
    [
        ("postgres", "redis", "prefork", ["tests.integration.revocation.with_sentry"]),
        ("mysql", "rabbitmq", "gevent", []),
    ],
)
def test_it_waits_unchanged_for_the_database(deploy, database, broker, pool, extras):
    site = deploy(tasks=[tasks, *extras])

    @site.run
    def task_ids():
        def call(campaign_id):
            options = {"headers": {"tenant": "acme"}, "argsrepr": "hidden"}
            return describe_request.si(campaign_id, "secret").set(**options)

        results = call(1).delay(), chain(call(2), send.si(2, "tail")).delay()
        revoke("campaign:1")
        return results

    revoked, tail = task_ids
    site.database.proxy.refuse()
    # On MySQL, the system checks of Django 6.1 connect, and would stop any worker.
    worker = site.start_worker(pool=pool, env={"CELERY_SKIP_CHECKS": "1"})
    worker.wait_for_log(f"[{revoked}] received", count=3)
    assert drain(site) == []  # Tasks with no scope go on.
    assert (site.ledger.count("ran"), site.client.state(revoked)) == (0, "PENDING")
    worker.wait_for_log("Cannot read cutoffs")

    site.database.proxy.restore()
    site.client.wait_for_state(revoked, "REVOKED")
    site.client.wait_for_state(tail, "SUCCESS")
    assert site.ledger.values("ran") == [[2, 0, "acme", "hidden"]]


def test_a_hanging_database_does_not_fail_it_by_its_soft_time_limit(site):
    task_id = site.run(lambda: send.apply_async((1, "sent"), soft_time_limit=1))
    site.database.proxy.stall()
    worker = site.start_worker()
    worker.wait_for_log(f"[{task_id}] received", count=2)
    site.database.proxy.restore()
    site.client.wait_for_state(task_id, "SUCCESS")
    assert site.ledger.values("sent") == ["sent"]


@pytest.mark.deployment(tasks=[tasks, stock_tasks], celery={"task_time_limit": 1.2})
def test_a_hanging_database_neither_fills_the_pool_nor_spends_a_hard_time_limit(site):
    worker = site.start_worker(concurrency=2)
    wait_until(worker.ping)
    site.client.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=30)
    ids = site.run(lambda: [send.delay(1, n) for n in range(3)])
    ids += site.run(lambda: [stock_tasks.once.delay(n) for n in range(3)])
    site.database.proxy.stall()
    site.client.app.control.add_consumer("celery")
    worker.wait_for_log(f"[{ids[-1]}] received", count=2)
    site.client.wait_for_state(site.client.send_task("note"), "SUCCESS")
    assert {site.client.state(each) for each in ids} == {"PENDING"}

    site.database.proxy.restore()
    for each in ids:
        site.client.wait_for_state(each, "SUCCESS")
    assert sorted(site.ledger.values("sent")) == sorted(site.ledger.values("ran")) == [0, 1, 2]


@pytest.mark.deployment(proxied=["database", "broker"], broker="rabbitmq")
def test_until_the_broker_confirms_it_too_it_waits_in_the_worker(site):
    worker = site.start_worker(tasks=[tasks, "tests.integration.once.slow_claim"], pool="threads")
    site.run(lambda: tasks.fan_out.delay(2))  # Opens the worker's connections for publishing.
    drain(site, generations=3)
    with site.hold("claim") as gate:
        task_id = site.run(lambda: send.delay(1, "sent"))
        gate.wait_for_arrival()
        site.database.proxy.refuse()
        site.broker.proxy.stall()
    worker.wait_for_log("Cannot read cutoffs")
    site.broker.proxy.refuse()  # What was in flight is lost.
    worker.wait_for_log("Cannot send tasks back")
    assert "sent" not in site.ledger.values("sent")
    site.database.proxy.restore()
    site.client.wait_for_state(task_id, "SUCCESS")


def test_a_running_task_outlives_the_database_and_its_connections(site):
    worker = site.start_worker()
    with site.hold("midway") as gate:
        task_id = site.run(lambda: tasks.watch.delay(1))
        gate.wait_for_arrival()
        site.database.proxy.refuse()
    site.client.wait_for_state(task_id, "SUCCESS")
    worker.wait_for_log("is_revoked() says no")

    site.database.proxy.restore()
    with site.hold("midway") as gate:
        site.client.send_task(tasks.watch.name, 1)
        gate.wait_for_arrival()
        site.database.proxy.cut()
        site.start_producer().run(revoke, "campaign:1")
    site.ledger.wait_for("is revoked", 4)
    assert site.ledger.values("is revoked") == [False, False, False, True]


@pytest.mark.deployment(migrated=False)
def test_before_the_migration_tasks_run_and_revoke_says_what_to_do(site):
    site.run(lambda: send.delay(1, "sent"))
    with pytest.raises(RuntimeError, match=r"manage\.py migrate"):
        site.run(revoke, "campaign:1")
    site.start_worker()
    assert drain(site) == ["sent"]


@pytest.mark.parametrize("database", ["postgres", "mysql", "sqlite"])
@pytest.mark.deployment(proxied=[])
def test_before_the_latest_migration_cutoffs_hold_and_commits_send(site, database):
    site.manage("migrate", "celery_safeguards", "0001")

    @site.run
    def _():
        send.delay(1, "paused")
        with transaction.atomic():
            revoke("campaign:1")
            send.delay(1, "resumed")

    assert "manage.py migrate" in site.producer.logs()
    site.start_worker(pool="solo")
    assert drain(site) == ["resumed"]
