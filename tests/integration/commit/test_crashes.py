"""`kill -9` at each step between write, commit, publish and delete."""

import pytest
from django.db import connection, transaction

from celery_safeguards import lifecycle
from celery_safeguards.relay.publisher import Publisher
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    all_that_ran,
    end_leases,
    left_to_the_relay,
    relay_until_idle,
    rows,
)
from tests.project.models import Item
from tests.project.probes import die
from tests.support.producer import ProducerDied

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards={"RELAY_AFTER": 1})

NEVER, ONCE = [], ["a", "b"]


def die_at(step):
    when, _, what = step.partition(" ")
    owner, name = {
        "write": (lifecycle, "insert"),
        "commit": (connection, "_commit"),
        "lease": (lifecycle, "lease_due"),
        "publish": (Publisher, "send"),
        "note": (lifecycle, "sent"),
    }[what]
    stock = getattr(owner, name)
    setattr(owner, name, die if when == "before" else lambda *args: die(stock(*args)))


def commit_two_tasks():
    with transaction.atomic():
        Item.objects.create()
        tasks.job.delay("a")
        tasks.scoped.delay("b")


def assert_ran(site, expected):
    end_leases(site)
    site.start_worker(pool="solo")
    assert all_that_ran(site) == expected
    assert len(set(site.ledger.values("ran", "task_id"))) == len(set(expected))
    assert site.database.execute("SELECT COUNT(*) FROM project_item")[0][0] == bool(expected)


@pytest.mark.parametrize(
    ("step", "expected", "database", "broker"),
    [
        ("before write", NEVER, "postgres", "redis"),
        ("after write", NEVER, "mysql", "redis"),
        ("before commit", NEVER, "sqlite", "redis"),
        ("after commit", ONCE, "postgres", "rabbitmq"),
        ("before publish", ONCE, "pgbouncer", "redis"),
        ("after publish", ONCE, "postgres", "redis"),
        ("after note", ONCE, "postgres", "redis"),
    ],
)
def test_a_producer_is_killed(site, step, expected, database, broker):
    with pytest.raises(ProducerDied):
        site.run(lambda: (die_at(step), commit_two_tasks()))
    assert_ran(site, expected)


@pytest.mark.parametrize(
    ("step", "expected", "database", "broker"),
    [
        ("before lease", ONCE, "postgres", "redis"),
        ("after lease", ONCE, "mysql", "redis"),
        ("after publish", ONCE, "postgres", "rabbitmq"),
        ("after note", ONCE, "sqlite", "redis"),
    ],
)
def test_a_relay_is_killed(site, step, expected, database, broker):
    @site.run
    def _():
        with left_to_the_relay():
            commit_two_tasks()

    assert rows(site) == ["waiting"] * 2
    with pytest.raises(ProducerDied):
        site.run(lambda: (die_at(step), relay_until_idle()))
    assert_ran(site, expected)


def test_what_a_crash_just_after_the_commit_loses(site):
    site.start_worker(pool="solo")
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            with transaction.atomic():
                transaction.on_commit(die)
                tasks.job.delay("delay")
                tasks.job.delay_on_commit("delay_on_commit")
                tasks.job.apply_async_on_commit(["apply_async_on_commit"])
                tasks.fleeting.delay("lost: durable=False")
                tasks.plain.delay_on_commit("lost: stock Celery")

    assert all_that_ran(site) == ["apply_async_on_commit", "delay", "delay_on_commit"]
