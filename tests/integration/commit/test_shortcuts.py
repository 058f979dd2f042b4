"""What makes a call fast must change nothing else."""

import json
import signal

import pytest
from celery.exceptions import SoftTimeLimitExceeded
from django.db import Error, close_old_connections, connection, transaction
from django.test import override_settings

from celery_safeguards.models import StoredMessage
from tests.integration.end_to_end import tasks
from tests.integration.tracking.helpers import TABLE, entries
from tests.integration.tracking.tasks import plain
from tests.project.celery import app
from tests.project.models import Item
from tests.project.probes import pause_at

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks])]

ENOUGH = 2


def commit_tasks(count):
    for number in range(count):
        with transaction.atomic():
            tasks.send.delay(1, number)


def test_a_row_that_is_its_transactions_first_statement_rolls_back_with_it(site):
    @site.run
    def _():
        commit_tasks(ENOUGH)

        def fail():
            raise ZeroDivisionError

        connection._commit = fail
        with pytest.raises(ZeroDivisionError):
            commit_tasks(1)
        del connection._commit
        assert StoredMessage.objects.count() == ENOUGH

    assert site.client.queue_length() == ENOUGH


def test_a_commit_inside_a_psycopg_pipeline_sends_its_task(site):
    @site.run
    def _():
        connection.ensure_connection()
        with connection.connection.pipeline():
            commit_tasks(1)
            with transaction.atomic():
                commit_tasks(2)
            commit_tasks(1)
        assert StoredMessage.objects.count() == 4

    assert site.client.queue_length() == 4


def test_a_changed_celery_setting_applies_to_the_next_call(site):
    @site.run
    def _():
        commit_tasks(1)
        with override_settings(CELERY_TASK_DEFAULT_QUEUE="overridden"):
            commit_tasks(2)
        app.conf.CELERY_TASK_DEFAULT_QUEUE = "assigned"
        commit_tasks(3)

    queues = ("celery", "overridden", "assigned")
    assert [site.client.queue_length(queue) for queue in queues] == [1, 2, 3]


@pytest.mark.deployment(proxied=["database"])
def test_a_commit_that_is_interrupted_or_cut_off_leaves_django_able_to_reconnect(site):
    def commit_until(seconds):
        def interrupt(*_):
            raise SoftTimeLimitExceeded

        signal.signal(signal.SIGALRM, interrupt)
        with pytest.raises((Error, SoftTimeLimitExceeded)), transaction.atomic():
            Item.objects.create()
            tasks.send.delay(1, "in doubt")
            pause_at("commit")
            signal.setitimer(signal.ITIMER_REAL, seconds)
        close_old_connections()

    site.run(commit_tasks, 1)
    for fault, seconds in [("cut", 0), ("stall", 2)]:
        with site.hold("commit") as gate:
            site.producer.begin(commit_until, seconds)
            gate.wait_for_arrival()
            getattr(site.database.proxy, fault)()
        site.producer.result()
        site.database.proxy.cut()
        site.database.proxy.restore()
        site.run(commit_tasks, 1)
    assert site.client.queue_length() == 3


@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_one_statement_writes_a_large_row_as_it_is_and_dates_its_message(site, database):
    @site.run
    def created_at():
        with transaction.atomic():
            plain.delay("a" * 100_000)
        row = StoredMessage.objects.get()
        assert b"a" * 100_000 in bytes(row.body)
        return row.created_at

    [entry] = entries(site)
    assert json.loads(entry["headers"]["safeguards"])["stamp"] == created_at
    if database == "postgres":
        stored = site.database.execute(f"SELECT pg_column_size(body) FROM {TABLE}")
        assert stored[0][0] > 100_000
