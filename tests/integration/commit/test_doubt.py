"""A row whose message the broker may already have had."""

import pytest
from celery import chain
from django.db import transaction

from celery_safeguards import backends, canvas, lifecycle
from celery_safeguards.relay.publisher import for_callers
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    TABLE,
    commit_call,
    end_leases,
    left_to_the_relay,
    relay_until_idle,
    rows,
)
from tests.project import app, probes
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards={"RELAY_AFTER": 20})


def publish_and_die(site):
    """Leaves the row of a workflow's first step, which the broker has."""

    def send():
        lifecycle.sent = lambda *_: probes.die()
        first = tasks.job.si("first").set(task_id="first", expires=3600)
        with transaction.atomic():
            chain(first, tasks.job.si("second").set(task_id="second", queue="later")).delay()

    with pytest.raises(ProducerDied):
        site.start_producer().run(send)


def expire_the_row(site):
    expired = "REPLACE(envelope, '\"expires\":1', '\"expires\":')"
    site.database.execute(f"UPDATE {TABLE} SET envelope = {expired}")
    end_leases(site)
    site.run(relay_until_idle)


@pytest.mark.parametrize("database", ["postgres", "mysql", "sqlite"])
def test_the_leftover_row_of_a_task_that_ran_expires_with_no_effect(site, database):
    publish_and_die(site)
    site.start_worker(pool="solo", bootstep=False)
    site.client.wait_for_state("first", "SUCCESS")
    expire_the_row(site)
    assert rows(site) == []
    assert (site.client.state("first"), site.client.state("second")) == ("SUCCESS", "PENDING")


def test_with_no_result_to_tell_it_is_shown_and_its_workflow_waits_for_a_person(site):
    publish_and_die(site)
    expire_the_row(site)
    assert rows(site) == ["failed"]
    assert (site.client.state("first"), site.client.state("second")) == ("PENDING", "PENDING")
    shown = " ".join(site.manage("safeguards", "show", "first").stdout.split())
    assert "it may have been sent already, and has since expired" in shown

    site.manage("safeguards", "replay", "first")  # It stays in doubt, and has still expired.
    site.run(relay_until_idle)
    assert (rows(site), site.client.state("second")) == (["failed"], "PENDING")

    site.manage("safeguards", "discard", "first", "--no-input")
    assert (site.client.state("first"), site.client.state("second")) == ("REVOKED", "REVOKED")


@pytest.mark.deployment(broker="rabbitmq", proxied=["broker"])
def test_a_publish_with_no_answer_is_in_doubt_and_one_that_was_not_tried_is_not(site):
    site.run(lambda: commit_call(tasks.job, "connects"))
    site.broker.proxy.stall()
    site.run(lambda: [commit_call(tasks.job, name) for name in ("unanswered", "untried")])
    site.broker.proxy.refuse()
    wait_until(lambda: rows(site, "owner") == [None, None])
    assert [doubt for _, doubt in sorted(rows(site, "created_at, in_doubt"))] == [True, False]


def test_ending_a_row_waits_for_a_result_backend_that_takes_no_write(site):
    @site.run
    def _():
        first = tasks.job.si().set(task_id="first", expires=0.01)
        with left_to_the_relay(), transaction.atomic():
            chain(first, tasks.job.si().set(task_id="second")).delay()

    site.run(lambda: for_callers(app).require_markers())
    redis = site.broker.server.client()
    redis.config_set("maxmemory", 1)
    site.run(relay_until_idle)  # It is free to send other rows.
    site.producer.wait_for_log("Cannot end tasks until the result backend is back")
    assert rows(site, "state, owner") == [("waiting", None)]

    def fill_up_after_the_probe():
        backends.require = lambda *_: app.backend.client.config_set("maxmemory", 1)
        relay_until_idle()

    redis.config_set("maxmemory", 0)
    site.database.execute(f"UPDATE {TABLE} SET due_at = 0")
    site.producer.begin(fill_up_after_the_probe)
    wait_until(lambda: redis.config_get("maxmemory")["maxmemory"] == "1")
    [leased_until] = rows(site, "due_at")
    wait_until(lambda: rows(site, "due_at")[0] > leased_until + 4e6, "the lease's renewal")
    redis.config_set("maxmemory", 0)
    site.producer.result()
    assert (rows(site), site.client.state("second")) == ([], "REVOKED")


@pytest.mark.deployment(safeguards={"REQUEUE_DELAY": 0.1, "MAX_REQUEUES": 0})
@pytest.mark.parametrize("earlier", ["SUCCESS", "FAILURE"])
def test_a_result_of_the_same_id_does_not_delete_a_row_that_cannot_be_sent(site, earlier):
    site.client.app.backend.store_result(
        "first", ValueError() if earlier == "FAILURE" else 1, earlier
    )
    publish_and_die(site)
    site.broker.server.client().set("celery", "not a list")
    end_leases(site)
    wait_until(lambda: site.run(relay_until_idle) or rows(site) != ["waiting"])
    assert rows(site) == ["failed"]


def test_a_crash_while_ending_an_expired_row_is_made_good(site):
    def send_and_die():
        first = tasks.job.si().set(task_id="first", expires=-1)
        with left_to_the_relay(), transaction.atomic():
            chain(first, tasks.job.si().set(task_id="second")).delay()
        canvas.end_workflow = lambda *_: probes.die()
        relay_until_idle()

    with pytest.raises(ProducerDied):
        site.start_producer().run(send_and_die)
    end_leases(site)
    site.run(relay_until_idle)
    assert (rows(site), site.client.state("second")) == ([], "REVOKED")
