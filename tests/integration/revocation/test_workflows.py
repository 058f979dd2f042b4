"""Cutoffs, for the tasks that Celery calls or sends on another's behalf."""

import pytest
from celery import group
from django.db import transaction

from celery_safeguards import revoke
from tests.integration.revocation import tasks
from tests.integration.revocation.running import drain
from tests.integration.revocation.tasks import alert, broken, plain, send
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks])]


def test_each_item_of_a_map_is_checked_by_itself(site):
    def call_maps(name):
        items = [(1, f"{name} 1"), (2, f"{name} 2")]
        send.starmap(items).delay()
        send.chunks(items, 1).delay()
        (plain.si() | send.starmap(items).set(immutable=True)).delay()

    @site.run
    def _():
        call_maps("old")
        alert.map([1, 2]).delay()
        with transaction.atomic():
            call_maps("old")
            revoke("campaign:1")
            call_maps("new")

    worker = site.start_worker()
    expected = ["alert 2", *["new 1"] * 3, *["new 2"] * 3, *["old 2"] * 6]
    assert sorted(drain(site, generations=3)) == expected
    assert worker.logs().count("scope 'campaign:1' was revoked") == 7

    with site.hold("midway") as gate:
        site.run(lambda: tasks.send_through_child.starmap([(3, "child"), (3, "second")]).delay())
        gate.wait_for_arrival()
        site.run(revoke, "campaign:3")
    assert sorted(drain(site, generations=3)) == expected
    assert site.ledger.values("is revoked") == [True]


def test_items_are_checked_in_later_chunks_and_with_any_base_class(site):
    @site.run
    def _():
        items = [(1, "revoked"), (2, "kept")]
        plain.apply_async(link=send.chunks(items, 1).set(immutable=True))
        tasks.send_by_own_call.starmap(items).delay()
        tasks.send_as_subclass.starmap(items).delay()
        revoke("campaign:1")

    site.start_worker()
    assert drain(site, generations=4) == ["kept"] * 3


@pytest.mark.deployment(proxied=["database"])
def test_a_maps_soft_time_limit_holds_while_an_item_waits_for_the_database(site):
    site.start_worker()
    site.database.proxy.refuse()
    task_id = site.run(lambda: alert.map([1]).apply_async(soft_time_limit=1))
    site.client.wait_for_state(task_id, "FAILURE")
    assert site.ledger.values("sent") == []


def test_a_later_step_that_is_a_chain_counts_as_created_with_its_workflow(site):
    @site.run
    def _():
        for campaign in (1, 2):
            (plain.si() | group(send.si(campaign, "step") | plain.si(), plain.si())).delay()
            plain.apply_async(link=send.si(campaign, "link") | plain.si())
            broken.apply_async(link_error=send.si(campaign, "errback") | plain.si())
        tasks.overruns.apply_async(link_error=send.si(1, "time limit") | plain.si())
        revoke("campaign:1")

    worker = site.start_worker()
    wait_until(lambda: worker.logs().count("scope 'campaign:1' was revoked") >= 4)
    assert sorted(drain(site, generations=2)) == ["errback", "link", "step"]


def test_an_errback_counts_as_created_with_its_task(site):
    @site.run
    def _():
        revoke("campaign:1", "campaign:4", created_before=None)
        broken.apply_async(link_error=alert.si(1))
        broken.apply_async(link_error=alert.si(2))
        (plain.si() | broken.si().on_error(alert.si(3))).delay()
        revoke("campaign:2", "campaign:3")
        plain.apply(link=alert.si(4))

    site.start_worker()
    assert sorted(drain(site, generations=4)) == ["alert 1", "alert 4"]


def test_a_replacement_is_new_work_in_all_its_steps_and_the_rest_of_the_chain_is_not(site):
    @site.run
    def _():
        with transaction.atomic():
            tasks.restart_by_replacing.delay(1, is_scope_known=True)
            tasks.restart_by_replacing.delay(2, is_scope_known=False)
            (tasks.restart_by_replacing.s(3, True) | send.si("tail", "old work")).delay()
            (tasks.restart_by_replacing.s(4, False) | send.si("tail", "old work")).delay()

    site.start_worker()
    assert drain(site, generations=5) == ["new work"] * 4


def test_a_scope_that_cannot_be_made_loses_neither_a_retry_nor_a_step(site):
    site.start_worker()
    retried = site.run(lambda: tasks.forget_own_scope.delay("order"))
    first = site.run(lambda: (plain.si(None) | tasks.process.s()).delay().parent)
    site.client.wait_for_state(retried, "SUCCESS")
    assert sorted(drain(site, generations=2)) == ["retry", "step with no scope"]
    assert site.client.state(first) == "SUCCESS"


@pytest.mark.deployment(
    celery={"task_annotations": ["tests.integration.revocation.tasks.Annotation"]}
)
def test_an_annotation_does_not_take_the_place_of_the_check(site):
    site.run(lambda: [send.delay(1, "old"), revoke("campaign:1"), send.delay(1, "new")])
    site.start_worker()
    assert drain(site) == site.ledger.values("annotated") == ["new"]
