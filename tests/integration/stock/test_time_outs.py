"""A database that is slow, and time-outs that come while we wait for it."""

import asyncio
import signal

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from django.db import connection, transaction

from celery_safeguards.compat.django import make_unpooled
from tests.integration.commit.helpers import TABLE, commit_call
from tests.integration.stock import tasks
from tests.support.proxy import Proxy

pytestmark = pytest.mark.deployment(tasks=[tasks], proxied=["database"])


def raise_soon(error):
    def handler(*_):
        raise error

    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)


@pytest.mark.parametrize(("login", "limit"), [(1.7, None), (0.6, 1)])
def test_a_login_that_is_slower_than_the_check_waits_only_delays_a_task(
    deploy, monkeypatch, login, limit
):
    async def serve_late(*args, serve=Proxy._serve):
        await asyncio.sleep(login)
        await serve(*args)

    monkeypatch.setattr(Proxy, "_serve", serve_late)
    site = deploy(celery={"task_soft_time_limit": limit})
    site.start_worker()
    task_id = site.run(lambda: commit_call(tasks.scoped, 1))
    site.client.wait_for_state(task_id, "SUCCESS")


@pytest.mark.parametrize("error", [RuntimeError, AssertionError])
def test_a_signals_error_is_not_taken_for_a_ban_on_queries(site, error):
    site.run(lambda: tasks.scoped.delay(0))
    site.database.proxy.stall()

    @site.run
    def _():
        raise_soon(error)
        with pytest.raises(error):
            tasks.scoped.delay(1)


def test_a_time_out_during_our_insert_leaves_the_connection_usable(site):
    @site.run
    def _():
        commit_call(tasks.job)
        other = make_unpooled("default", {})
        other.cursor().execute(f"BEGIN; LOCK TABLE {TABLE} IN SHARE MODE")
        raise_soon(SoftTimeLimitExceeded)
        with pytest.raises(SoftTimeLimitExceeded), transaction.atomic():
            tasks.job.delay()
        with connection.cursor() as cursor:
            assert cursor.execute("SELECT 1").fetchone() == (1,)
