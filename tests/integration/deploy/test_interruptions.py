"""A worker is killed, or told to stop, at each step between a delivery and its ack."""

import pytest
from celery import signature

from tests.integration.deploy import pauses, tasks
from tests.integration.deploy.helpers import (
    PATIENT,
    assert_each_novelty_runs_once,
    rows,
    run_known_task,
    send_novelties,
    wait_for_rows,
)
from tests.support.waiting import assert_stays, wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks, pauses], safeguards=PATIENT)


def redeliver_unacked(site):
    """As kombu does after the visibility timeout, which it checks only every 100 seconds."""
    options = {"visibility_timeout": 0}
    with site.client.app.connection_for_write(transport_options=options) as connection:
        connection.default_channel.qos.restore_visible()


@pytest.mark.parametrize(
    ("step", "broker", "stored"),
    [
        ("before BEGIN", "rabbitmq", {}),
        ("before COMMIT", "rabbitmq", {}),
        ("before ack", "rabbitmq", {"parked": 1}),
        ("before ack", "redis", {"parked": 1}),
        ("before ack", "sqs", {"parked": 1}),
    ],
)
def test_kill_9_at_each_step_loses_nothing_and_stores_it_once(deploy, step, broker, stored):
    options = {"visibility_timeout": 3} if broker == "sqs" else {}
    site = deploy(celery={"broker_transport_options": options})
    old = site.start_worker(release="old")
    with site.hold(step) as gate:
        send_novelties(site, 1)
        gate.wait_for_arrival()
        old.kill()
    assert rows(site) == stored
    if broker == "redis":
        redeliver_unacked(site)
    old.start()
    site.ledger.wait_for("parked", timeout=120)
    assert rows(site) == {"parked": 1}
    assert old.stop() == 0
    site.start_worker()
    assert_each_novelty_runs_once(site, 1)


@pytest.mark.deployment(broker="rabbitmq")
def test_kill_9_after_the_ack_leaves_it_to_the_row(site):
    old = site.start_worker(release="old")
    send_novelties(site, 1)
    site.ledger.wait_for("parked")
    run_known_task(site)
    old.kill()
    site.start_worker()
    assert_each_novelty_runs_once(site, 1)


@pytest.mark.deployment(broker="rabbitmq", safeguards={"MAX_REQUEUES": 0})
def test_kill_9_between_the_failed_row_and_the_result_still_ends_the_task(site):
    old = site.start_worker(release="old")
    with site.hold("after COMMIT") as gate:
        task_id = site.client.send_task("novelty", link_error=signature("errback"))
        gate.wait_for_arrival()
        old.kill()
    assert (rows(site), site.client.state(task_id)) == ({"failed": 1}, "PENDING")
    old.start()
    site.ledger.wait_for("task_unknown")
    assert (rows(site), site.client.state(task_id)) == ({"failed": 1}, "FAILURE")
    assert site.ledger.count("errback") == 1


@pytest.mark.corner
@pytest.mark.parametrize(
    ("step", "broker", "pool"),
    [
        ("before BEGIN", "sqs", "threads"),
        ("before ack", "redis", "prefork"),
        ("before ack", "rabbitmq", "gevent"),
        ("before COMMIT", "rabbitmq", "solo"),
    ],
)
def test_a_warm_shutdown_at_each_step_neither_loses_nor_repeats(deploy, step, broker, pool):
    # On SQS, the last poll of a stopped worker hides a message until the visibility timeout.
    site = deploy(celery={"broker_transport_options": {"visibility_timeout": 10}})
    old = site.start_worker(release="old", pool=pool)
    with site.hold(step) as gate:
        send_novelties(site, 20)
        gate.wait_for_arrival()
        old.begin_stop()
        site.ledger.wait_for("stopping")
        assert_stays(lambda: not site.ledger.count("stopped"), seconds=0.3)
    assert old.wait_for_exit() == 0
    site.start_worker()
    assert_each_novelty_runs_once(site, 20)


@pytest.mark.deployment(broker="rabbitmq")
def test_a_write_that_outlasts_the_shutdown_does_not_commit(site):
    old = site.start_worker(release="old")
    with site.hold("exit") as exit_gate, site.hold("before BEGIN") as write:
        send_novelties(site, 1)
        write.wait_for_arrival()
        old.begin_stop()
        exit_gate.wait_for_arrival()
        write.release()
        wait_until(lambda: "a write took too long" in old.logs() or rows(site))
    wait_for_rows(site)
    site.start_worker()
    assert_each_novelty_runs_once(site, 1)
