"""A transaction with many calls and many revocations does not look at each pair of them."""

import tracemalloc
from unittest.mock import patch

import pytest
from celery import chain
from django.db import transaction

from celery_safeguards import now, revoke, safe_task
from celery_safeguards.message import Header
from celery_safeguards.testing import capture_tasks

pytestmark = pytest.mark.django_db


@safe_task
def choose(shop):
    return shop


@safe_task(scope="shop:{shop}")
def reindex(shop, label=None):
    return label


def labels_run(captured):
    return [task.result for task in captured.run() if task.state == "SUCCESS"]


def test_a_scope_revoked_before_each_call_costs_the_same_each_time():
    rounds = 300
    with capture_tasks() as captured:
        counting = patch.object(Header, "stamp_for", autospec=True, side_effect=Header.stamp_for)
        with counting as stamp_for, transaction.atomic():
            for number in range(rounds):
                revoke("shop:1")
                reindex.delay(1, number)
        assert labels_run(captured) == [rounds - 1]
    assert stamp_for.call_count <= 2 * rounds


def test_calls_that_an_earlier_revocation_did_not_cover_are_not_passed_over():
    with capture_tasks() as captured:
        with transaction.atomic():
            reindex.delay(1, "before a revocation that was undone")
            with transaction.atomic():
                revoke("shop:1")
                transaction.set_rollback(True)
            early = now()
            reindex.delay(1, "after a dated cutoff")
            revoke("shop:1", created_before=early)
            revoke("shop:1")
            reindex.delay(1, "last")
            revoke("shop:1", created_before=early)
        assert labels_run(captured) == ["last"]


def test_workflows_of_unknown_scope_are_not_copied_for_each_revocation():
    with capture_tasks(), transaction.atomic():
        for shop in range(20):
            chain(choose.s(shop), reindex.s()).delay()
        tracemalloc.start()
        try:
            for shop in range(500):
                revoke(f"shop:{shop}")
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert held < 10 * 2**20
