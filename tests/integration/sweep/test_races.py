"""Sweeps that meet workers, producers, each other, and `kill -9`."""

import random
from collections import Counter

import pytest
from celery import current_app
from django.db import transaction

from celery_safeguards.revocation.sweep import lists, recovery
from tests.integration.sweep import tasks
from tests.integration.sweep.helpers import (
    SIDE_QUEUE,
    cancel,
    entries,
    leftovers,
    pause,
    queued_ids,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], celery=SIDE_QUEUE)


def enqueue(calls):
    with transaction.atomic():
        return [tasks.send.apply_async(call, queue="side").id for call in calls]


def shorten_lease():
    lists.LEASE_SECONDS = 2


def test_two_sweeps_under_a_busy_worker_and_producer_disturb_nothing_else(site):
    chance = random.Random(5)
    calls = [(chance.choice([1, 1, 2, 2, 3]), number) for number in range(2000)]
    later = [(3, number) for number in range(2000, 2200)]
    ids = site.run(enqueue, calls)
    sweepers = {1: site.start_producer(), 2: site.start_producer()}
    site.start_worker(pool="solo", queues=["side"])
    site.ledger.wait_for("sent")

    site.producer.begin(lambda: [enqueue([call]) for call in later])
    for campaign, sweeper in sweepers.items():
        sweeper.begin(pause, campaign)
    counts = [sweeper.result() for sweeper in sweepers.values()]
    ids += [task_id for [task_id] in site.producer.result()]
    site.ledger.wait_for("sent", value=later[-1][1], timeout=90)

    ran, skipped = site.ledger.values("sent"), site.ledger.values("skipped")
    assert ran == sorted(ran)
    assert {number for campaign, number in calls + later if campaign == 3} <= set(ran)
    assert Counter(skipped + [ids[number] for number in ran]) == Counter(ids)
    assert min(counts) > 0
    by_sweeper = Counter(site.ledger.values("skipped", "process"))
    assert counts == [by_sweeper[sweeper.name] for sweeper in sweepers.values()]
    assert leftovers(site) == []


def test_a_second_sweep_waits_for_the_first_and_takes_nothing_twice(site):
    site.client.send_task("tests.integration.sweep.tasks.gated", 2, "gate")
    live = site.run(lambda: [tasks.send.delay(number % 2).id for number in range(100)][::2])
    second = site.start_producer()
    with site.hold("judging") as gate:
        site.producer.begin(cancel, 1)
        gate.wait_for_arrival()
        redis = site.broker.redis.client()
        redis.config_resetstat()
        second.begin(cancel, 1)
        wait_until(lambda: redis.info("commandstats").get("cmdstat_set", {}).get("calls", 0) > 2)
        assert len(gate.arrivals()) == 1
    assert [site.producer.result(), second.result()] == [50, 0]
    assert queued_ids(site)[1:] == live
    assert site.ledger.count("revoked") == 50


def test_a_sweep_killed_while_copying_leaves_the_queue_as_it_was(site):
    site.client.send_task("tests.integration.sweep.tasks.gated", 2, "gate", queue="side")
    site.run(enqueue, [(number % 2, number) for number in range(300)])
    before = entries(site, "side")
    site.run(shorten_lease)
    with site.hold("judging") as gate:
        site.producer.begin(cancel, 1)
        gate.wait_for_arrival()
        assert any(key.endswith(b".copy") for key in leftovers(site))
        site.producer.kill()

    assert entries(site, "side") == before
    site.start_worker()
    wait_until(lambda: leftovers(site) == [])
    assert entries(site, "side") == before
    assert site.ledger.count("revoked") == 0


@pytest.mark.parametrize("fate", ["killed", "stalled"])
def test_a_worker_finishes_the_endings_of_a_sweep_that_stopped(site, fate):
    ids = site.run(enqueue, [(n % 2, "gate" if n == 101 else n) for n in range(600)])
    site.run(shorten_lease)
    with site.hold("ending") as gate:
        site.producer.begin(pause, 1)
        gate.wait_for_arrival()
        assert queued_ids(site, "side") == ids[::2]
        assert site.client.state(ids[-1]) == "PENDING"
        if fate == "killed":
            site.producer.kill()
        site.start_worker()
        gate.wait_for_arrival(2)

    wait_until(lambda: leftovers(site) == [])
    if fate == "stalled":
        assert site.producer.result() == 51
    in_both_hands = [ids[101]] if fate == "stalled" else []
    assert Counter(site.ledger.values("revoked")) == Counter(ids[1::2] + in_both_hands)
    assert {site.client.state(task_id) for task_id in ids[1::2]} == {"REVOKED"}
    assert queued_ids(site, "side") == ids[::2]


def test_recovery_has_work_only_from_the_death_of_a_sweep_until_it_is_finished(site):
    def has_unfinished():
        return recovery.has_unfinished(current_app)

    ids = site.run(enqueue, [(1, "gate"), (1, 1)])
    site.run(shorten_lease)
    other = site.start_producer()
    assert not other.run(has_unfinished)
    with site.hold("ending") as gate:
        site.producer.begin(pause, 1)
        gate.wait_for_arrival()
        site.producer.kill()

    assert other.run(has_unfinished)
    wait_until(lambda: other.run(lambda: recovery.finish(current_app)) is None)
    assert site.ledger.values("revoked") == ids
    assert not other.run(has_unfinished)


def test_a_worker_that_may_not_read_a_swept_message_puts_it_back(site):
    ids = site.run(enqueue, [(1, "gate"), (1, 1)])
    site.run(shorten_lease)
    before = entries(site, "side")
    with site.hold("ending") as gate:
        site.producer.begin(pause, 1)
        gate.wait_for_arrival()
        site.producer.kill()

    site.start_worker(celery={"accept_content": ["application/x-other"]})
    wait_until(lambda: leftovers(site) == [])
    assert queued_ids(site, "side") == ids
    assert entries(site, "side") == before


@pytest.mark.deployment(proxied=["database"])
def test_the_task_outlasts_an_outage_but_fails_at_once_on_bad_input(site):
    def send(cutoff):
        name = "celery_safeguards.tasks.revoke_scope"
        return site.client.send_task(name, "campaign:1", kwargs={"created_before": cutoff})

    [revoked] = site.run(enqueue, [(1, 1)])
    site.start_worker()
    assert "naive" in str(site.client.wait_for_state(send("2020-01-01T00:00:00"), "FAILURE"))
    site.database.proxy.refuse()
    sweep = send(None)
    site.client.wait_for_state(sweep, "RETRY")
    site.database.proxy.restore()
    assert site.client.wait_for_state(sweep, "SUCCESS") == 1
    assert site.client.state(revoked) == "REVOKED"
