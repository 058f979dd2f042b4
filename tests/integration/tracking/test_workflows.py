"""A fault meets a chain or a chord, whose progress only the result backend has."""

import json

import pytest
from celery import VERSION, chain, chord, group

from celery_safeguards import pause, revoke
from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import (
    TABLE,
    column,
    entries,
    send,
    started,
    states,
    wait_for_states,
    wait_until_observed,
)
from tests.support.operations import safeguards
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


def test_a_death_in_a_step_that_is_large_or_has_an_old_result(site):
    doomed = site.start_worker(concurrency=2)
    first = site.run(lambda: chain(tasks.breaks_once.s(), tasks.late.s()).delay().parent.id)
    wait_for_states(site, errored=1)
    with site.hold("work"):
        site.manage("safeguards", "replay", first)

        @site.run
        def after_large():
            large = tasks.large_step.s("x" * 300_000).on_error(tasks.alarm.s())
            return chain(large, tasks.after.s()).delay().id

        site.ledger.wait_for("started", 2)
        doomed.kill()
    site.start_worker()

    wait_for_states(site, succeeded=2, failed=1)
    assert site.ledger.values("finished") == ["next step"]
    assert site.ledger.values("alarm") == ["WorkerLostError"]
    assert site.client.state(after_large) == "FAILURE"


@pytest.mark.corner
def test_a_chord_that_redis_has_lost_fails_and_a_later_one_runs(site):
    def call():
        members = [tasks.plain.s("a"), tasks.plain.s("b") | tasks.plain.s()]
        return chord(members)(tasks.after.s().on_error(tasks.alarm.s())).id

    site.start_worker()
    wait_until_observed(site, "served")
    with site.hold("work") as gate:
        lost = site.run(call)
        gate.wait_for_arrival()
        wait_for_states(site, running=1, queued=1)
        site.broker.redis.client().flushall()
        later = site.run(call)
        [given_up] = site.ledger.wait_for("given up")

    wait_for_states(site, succeeded=7, failed=1)
    assert (given_up.value, site.ledger.values("alarm")) == (lost, ["ChordError"])
    assert (site.client.state(lost), site.client.state(later)) == ("FAILURE", "SUCCESS")
    assert "has lost its chord" in site.manage("safeguards", "show", lost).stdout
    site.manage("safeguards", "discard", "--no-input", lost)


@pytest.mark.corner
@pytest.mark.deployment(tasks=[tasks], proxied=["broker"])
def test_a_body_that_returned_is_not_said_to_have_raised_if_the_backend_is_away(site):
    site.start_worker(concurrency=2)
    with site.hold("work"):
        [alone] = send(site, "late", "alone")
        site.ledger.wait_for("started")
        site.run(lambda: chord([tasks.late.s("a"), tasks.late.s("b")])(tasks.after.s()).id)
        site.ledger.wait_for("started", 2)
        site.broker.proxy.refuse()
    wait_until(lambda: column(site, "state", alone) == "succeeded")
    assert "its result could not be stored" in column(site, "reason", alone)
    site.broker.proxy.restore()

    wait_for_states(site, succeeded=4)
    assert (site.ledger.values("after"), started(site).count("alone")) == ([[["a", "b"]]], 1)


def test_a_retry_after_a_pool_process_died_is_no_failure(site):
    if VERSION < (5, 7):
        pytest.xfail("Celery has no such option")
    site.start_worker()
    site.run(lambda: tasks.retried_if_lost.delay().id)

    found = f"SELECT state FROM {TABLE} ORDER BY state"
    wait_until(lambda: site.database.execute(found) == [("passed",), ("queued",)])
    assert site.ledger.values("given up") == []


def test_what_a_task_sends_has_rows_before_that_task_ends(site):
    site.start_worker()
    with site.hold("sent"):
        site.run(lambda: tasks.fans_out.delay(200, 200_000).id)
        wait_for_states(site, running=1, queued=200, timeout=120)


def test_a_step_that_was_revoked_by_id_has_yet_to_answer_its_chord(site):
    site.start_worker(pool="solo")

    @site.run
    def body():
        pause("job:a")
        member = tasks.scoped.si("a") | tasks.plain.si().set(task_id="last")
        return chord([member, tasks.plain.si()])(tasks.after.s()).id

    wait_for_states(site, paused=1, succeeded=1)
    site.client.app.control.revoke("last", reply=True, limit=1, timeout=30)
    site.run(lambda: revoke("job:a"))
    site.client.wait_for_state(body, "FAILURE")


@pytest.mark.deployment(backend="sqlite")
def test_a_replay_forgets_the_results_that_its_failure_gave_to_later_steps(site):
    def call():
        steps = tasks.scoped.si("a") | group(tasks.plain.si(1), tasks.plain.si(2)) | tasks.after.s()
        task_id = steps.delay().id
        revoke("job:a")
        return task_id

    last = site.run(call)
    site.start_worker(pool="solo")
    site.client.wait_for_state(last, "REVOKED")
    wait_for_states(site, revoked=1)
    away = {"result_backend": f"db+sqlite:///{site.directory}/no/such/folder"}
    refused = site.manage(
        "safeguards", "replay", "--no-input", "--skipped-by=job:a", celery=away, check=False
    )
    assert "the result backend did not answer" in refused.stderr
    assert states(site) == {"revoked": 1}
    with site.hold("work"):
        site.run(lambda: safeguards("unrevoke", "job:a").out)
        site.run(lambda: safeguards("replay", "--skipped-by", "job:a").out)
        assert site.client.state(last) == "PENDING"
    site.client.wait_for_state(last, "SUCCESS")


def test_a_message_that_expires_after_its_copy_has_run_leaves_the_chain_alone(site):
    @site.run
    def last():
        return (tasks.plain.si("first") | tasks.plain.si("last")).delay().id

    [entry] = entries(site)
    site.start_worker(pool="solo")
    wait_for_states(site, succeeded=2)
    entry["headers"]["expires"] = "2020-01-01T00:00:00+00:00"
    site.broker.redis.client().lpush("celery", json.dumps(entry))
    send(site, "plain", "another", expires=-1)

    wait_for_states(site, succeeded=2, revoked=1)
    site.ledger.wait_for("skipped")
    assert (site.ledger.count("skipped"), site.client.state(last)) == (1, "SUCCESS")
