"""The harness works, and stock Celery has the failures that the plugin is for."""

import pytest
from django.db import connection, transaction
from django.db.utils import OperationalError

from tests.project.models import Item
from tests.project.probes import die
from tests.project.tasks import note
from tests.support import sample_tasks
from tests.support.producer import ProducerDied
from tests.support.waiting import assert_stays

pytestmark = pytest.mark.deployment(plugin=False, tasks=[sample_tasks])


@pytest.mark.parametrize(
    ("database", "broker", "pool"),
    [
        pytest.param("postgres", "redis", "prefork", marks=pytest.mark.corner),
        ("psycopg2", "rabbitmq", "threads"),
        ("pool", "quorum", "solo"),
        ("pgbouncer", "sqs", "prefork"),
        ("mysql", "redis", "gevent"),
        ("sqlite", "sqlite", "solo"),
    ],
)
def test_a_task_runs(site, database, broker, pool):
    @site.run
    def task_id():
        assert connection.Database.__name__.startswith("psycopg2") == (database == "psycopg2")
        Item.objects.create(name="first")
        return note.delay(7)

    assert site.client.queue_length() == 1
    site.start_worker(pool=pool)

    assert site.client.wait_for_state(task_id, "SUCCESS") == 7
    assert site.ledger.values("note") == [7]
    assert site.database.execute("SELECT name FROM project_item") == [("first",)]


def test_stock_celery_runs_a_task_that_was_rolled_back(site, celery_worker):
    @site.run
    def roll_back():
        with transaction.atomic():
            note.delay()
            transaction.set_rollback(True)

    site.ledger.wait_for("note")


def test_stock_celery_loses_a_task_when_the_producer_dies_after_the_commit(site):
    def commit_and_die():
        with transaction.atomic():
            Item.objects.create()
            transaction.on_commit(die)
            note.delay_on_commit()

    with pytest.raises(ProducerDied):
        site.run(commit_and_die)

    assert site.run(lambda: Item.objects.count()) == 1
    assert site.client.queue_length() == 0


def test_stock_celery_loses_a_task_that_an_old_worker_does_not_know(site):
    site.start_worker(release="old")

    task_id = site.run(lambda: sample_tasks.added_in_new_release.delay())

    assert type(site.client.wait_for_state(task_id, "FAILURE")).__name__ == "NotRegistered"


def test_a_gate_holds_a_task_while_its_worker_is_killed(site, celery_setup):
    with site.hold("note") as gate:
        site.client.send_task("note", "killed")
        gate.wait_for_arrival()
        celery_setup.worker.kill()

    celery_setup.worker.restart()
    site.client.send_task("note", "survived")
    site.ledger.wait_for("note")

    assert celery_setup.worker.ping()
    assert celery_setup.worker.stop() == 0
    assert site.ledger.values("note") == ["survived"]


@pytest.mark.deployment(proxied=["database"])
def test_a_proxy_refuses_and_stalls(site):
    def write():
        connection.close()
        Item.objects.create()

    site.database.proxy.refuse()
    with pytest.raises(OperationalError):
        site.run(write)

    site.database.proxy.stall()
    site.producer.begin(write)
    assert_stays(lambda: not site.database.execute("SELECT * FROM project_item"), seconds=0.3)
    site.database.proxy.restore()
    site.producer.result()


@pytest.mark.deployment(database="sqlite", broker="sqlite")
def test_an_assertion_in_a_producer_fails_the_test(site):
    def count_items():
        assert Item.objects.count() == 1

    with pytest.raises(AssertionError, match="assert 0 == 1"):
        site.run(count_items)
