"""When a kept message runs, and when it is given up on."""

import time

import pytest
from celery import signature
from celery.exceptions import NotRegistered

from celery_safeguards import revoke
from tests.integration.deploy import tasks
from tests.integration.deploy.helpers import (
    HASTY,
    PATIENT,
    assert_each_novelty_runs_once,
    rows,
    run_known_task,
    send_novelties,
    wait_for_heartbeats,
    wait_for_rows,
)
from tests.support.waiting import assert_stays, wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards=HASTY)


@pytest.mark.deployment(safeguards=PATIENT)
def test_only_a_worker_that_can_run_a_message_releases_it_and_does_so_at_once(site):
    old = site.start_worker(release="old")
    send_novelties(site, 5)
    site.client.send_task("greet", 1, 2, 3)
    site.ledger.wait_for("parked", 6)
    site.start_worker(queues=["elsewhere"])
    wait_for_heartbeats(site, 2)
    assert_stays(lambda: site.ledger.count("parked") == 6, seconds=1.5)
    old.kill()
    site.start_worker()
    wait_for_rows(site, parked=1, timeout=12)
    site.ledger.wait_for("novelty", 5)
    assert site.ledger.count("parked") == 6


@pytest.mark.deployment(broker="rabbitmq", safeguards={"REQUEUE_DELAY": 0.1, "MAX_REQUEUES": 0})
def test_nothing_is_given_up_on_with_nine_old_workers_to_one_new(site):
    releases = ["old"] * 9 + ["new"]
    for worker in [site.start_worker(release=r, pool="solo", wait=False) for r in releases]:
        worker.wait_until_ready()
    wait_for_heartbeats(site, 10)
    send_novelties(site, 10)
    greeting = site.client.send_task("greet", "Ada", True)
    assert_each_novelty_runs_once(site, 10)
    assert site.client.wait_for_state(greeting, "SUCCESS") == "new"
    assert site.ledger.count("parked") > 0


def test_a_busy_capable_worker_is_waited_for_without_a_hot_loop(site):
    site.start_worker(pool="solo", celery={"worker_prefetch_multiplier": 1})
    wait_for_heartbeats(site, 1)
    with site.hold("note") as busy:
        site.client.send_task("note")
        busy.wait_for_arrival()
        site.start_worker(release="old")
        # The busy worker may have asked for one more already.
        send_novelties(site, 2)
        task_id = site.ledger.wait_for("parked")[0].task_id
        parkings = site.ledger.wait_for("parked", 6, task_id=task_id)
        assert parkings[5].time - parkings[0].time > 1
        assert "failed" not in rows(site)
    assert_each_novelty_runs_once(site, 2)


@pytest.mark.parametrize(
    ("database", "broker"), [("postgres", "redis"), ("sqlite", "sqlite"), ("mysql", "sqs")]
)
def test_when_patience_runs_out_it_fails_loudly(site, database, broker):
    worker = site.start_worker(release="old")
    errbacks = [signature(name) for name in ("broken_errback", "errback", "errback_by_id")]
    tail = signature("step", task_id="tail")
    unknown = site.client.send_task("novelty", "a secret", link_error=errbacks, chain=[tail])
    misfit = site.client.send_task("greet", "a secret", True, link_error=errbacks)

    assert isinstance(site.client.wait_for_state(unknown, "FAILURE"), NotRegistered)
    assert isinstance(site.client.wait_for_state(misfit, "FAILURE"), TypeError)
    site.ledger.wait_for("errback_by_id", 2)
    site.ledger.wait_for("task_unknown")
    site.ledger.wait_for("task_failure")
    wait_for_rows(site, failed=2)
    assert sorted(site.ledger.values("errback")) == ["NotRegistered", "TypeError"]
    assert sorted(site.ledger.values("errback_by_id")) == sorted([unknown, misfit])
    assert site.ledger.values("task_unknown", "task_id") == [unknown]
    assert site.ledger.values("on_failure", "task_id") == [misfit]
    assert site.ledger.values("task_failure", "task_id") == [misfit]
    assert site.ledger.values("parked", task_id=unknown) == [0, 1]
    logs = worker.logs()
    assert f"Gave up on task novelty[{unknown}]" in logs
    assert f"manage.py safeguards replay {unknown}" in logs
    assert "a secret" not in logs
    assert "Could not send the event" not in logs

    assert site.client.state("tail") == "FAILURE"

    worker.kill()
    site.start_worker()
    site.manage("safeguards", "replay", unknown)
    site.client.wait_for_state("tail", "SUCCESS", timeout=60)


def test_patience_starts_at_the_eta(site):
    site.start_worker(release="old")
    due = time.time() + 2
    task_id = site.client.send_task("novelty", countdown=2)
    [failure] = site.ledger.wait_for("task_unknown", task_id=task_id)
    assert failure.time >= due + 0.2
    assert site.ledger.count("parked") <= 4


@pytest.mark.deployment(safeguards=PATIENT)
def test_what_has_expired_or_was_revoked_is_not_kept(site):
    worker = site.start_worker(release="old")
    wait_until(worker.ping)  # A command that comes before the worker listens is lost.
    site.client.app.control.revoke("revoked-by-id")
    worker.wait_for_log("revoked-by-id")
    site.client.send_task("novelty", task_id="revoked-by-id")
    worker.wait_for_log("its id was revoked through Celery")

    tail = signature("step")
    tail.freeze()
    site.client.wait_for_state(site.client.send_task("novelty", expires=1, link=tail), "REVOKED")
    site.client.wait_for_state(tail.id, "REVOKED")

    site.client.app.control.cancel_consumer("celery", reply=True, limit=1, timeout=30)

    @site.run
    def paused():
        result = tasks.scoped.delay(1)
        revoke("campaign:1")
        return result

    site.client.app.control.add_consumer("celery")
    site.client.wait_for_state(paused, "REVOKED")
    wait_for_rows(site)


@pytest.mark.deployment(safeguards={"MAX_REQUEUES": 0})
def test_a_slow_errback_holds_up_no_parking_and_a_late_worker_still_saves_the_next(site):
    site.start_worker(release="old")
    with site.hold("errback") as slow:
        site.client.send_task("never_known", link_error=signature("errback"))
        slow.wait_for_arrival()
        send_novelties(site, 1)
        site.client.send_task("never_known", countdown=600)
        wait_until(lambda: rows(site) == {"failed": 1, "parked": 1})
        run_known_task(site)
        site.start_worker()
        wait_for_heartbeats(site, 2)
    site.ledger.wait_for("novelty")
    wait_for_rows(site, failed=1, parked=1)
