"""The main job of each safeguard, on each kind of database and broker."""

import contextlib

import pytest
from celery.exceptions import NotRegistered
from celery.result import AsyncResult
from django.db import transaction

from celery_safeguards import now, revoke
from celery_safeguards.tasks import revoke_scope
from tests.integration.end_to_end import tasks
from tests.project.probes import die
from tests.support.databases import STORED
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.corner,
    pytest.mark.deployment(
        tasks=[tasks], safeguards={"RELAY_AFTER": 1, "REQUEUE_DELAY": 0.5, "MAX_REQUEUES": 3}
    ),
    pytest.mark.parametrize(
        ("database", "broker"),
        [("postgres", "redis"), ("sqlite", "sqlite"), ("mysql", "rabbitmq"), ("psycopg2", "sqs")],
    ),
]


def states(site):
    return [row[0] for row in site.database.execute(f"SELECT state FROM {STORED}")]


def test_a_task_is_sent_if_and_only_if_its_transaction_commits(site, database, broker):
    @site.run
    def _():
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            tasks.send.delay(1, "rolled back")
            raise ZeroDivisionError
        with transaction.atomic():
            assert isinstance(tasks.send.delay(1, "committed"), AsyncResult)
            tasks.send.apply_async((1, "committed too"))
        tasks.send.delay(1, "outside")

    assert states(site) == []
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            with transaction.atomic():
                transaction.on_commit(die)
                tasks.send.delay(1, "orphan")

    assert states(site) == ["waiting"]
    site.start_worker()
    wait_until(lambda: len(site.ledger.values("sent")) == 4 and states(site) == [])
    assert sorted(site.ledger.values("sent")) == ["committed", "committed too", "orphan", "outside"]


def test_an_unknown_task_waits_for_a_worker_that_knows_it(site, database, broker):
    site.start_worker(release="old", safeguards={"REQUEUE_DELAY": 600})
    site.run(lambda: [tasks.novelty.delay(number) for number in range(5)])
    wait_until(lambda: states(site) == ["parked"] * 5)
    site.start_worker(release="new")
    wait_until(lambda: len(site.ledger.values("novelty")) == 5 and states(site) == [], timeout=90)
    assert sorted(site.ledger.values("novelty")) == [0, 1, 2, 3, 4]


def test_a_task_that_no_worker_learns_fails_loudly(site, database, broker):
    worker = site.start_worker(release="old")
    task_id = site.run(lambda: tasks.novelty.delay(1))
    site.client.wait_for_state(task_id, "FAILURE")
    assert isinstance(site.client.app.AsyncResult(task_id).result, NotRegistered)
    worker.wait_for_log("after 3 requeues")
    wait_until(lambda: states(site) == ["failed"])


def test_a_late_revocation_skips_only_what_came_before_its_cutoff(site, database, broker):
    @site.run
    def skipped():
        before = tasks.send.delay(1, "before the pause")
        tasks.send.delay(11, "another campaign")
        cutoff = now()
        tasks.send.delay(1, "the resume")
        revoke_scope.delay("campaign:1", created_before=cutoff)
        with transaction.atomic():
            tasks.send.delay(2, "before, in one transaction")
            revoke("campaign:2")
            tasks.send.delay(2, "after, in one transaction")
        return before

    worker = site.start_worker()
    site.client.wait_for_state(skipped, "REVOKED")
    worker.wait_for_log("scope 'campaign:2' was revoked with cutoff")
    wait_until(lambda: len(site.ledger.values("sent")) == 3)
    assert sorted(site.ledger.values("sent")) == [
        "after, in one transaction",
        "another campaign",
        "the resume",
    ]
