"""Every way of calling a task, and the options that change when it is sent."""

import pytest
from celery import chord, group, signature
from django.db import transaction
from kombu.exceptions import OperationalError as BrokerError

from celery_safeguards import immediately
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    all_that_ran,
    commit_call,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rolled_back,
    rows,
    take_all,
)
from tests.project import app
from tests.project.models import Item
from tests.support.deployment import CELERY

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks])]


def call_every_workflow():
    add, total = tasks.add, tasks.total
    return [
        add.s(1, 2).delay(),
        signature(dict(add.s(1, 3))).apply_async(),
        (add.s(1, 2) | add.s(4)).delay(),
        (tasks.plain.s(5) | add.s(4)).delay(),
        group(add.s(n, n) for n in range(3)).delay(),
        chord([add.s(1, 1), add.s(2, 2) | add.s(1)], total.s()).delay(),
        (add.s(1, 1) | group(add.s(1), add.s(2)) | total.s()).delay(),
        add.apply_async((1, 1), link=add.s(1)),
        app.send_task(add.name, (4, 4)),
        add.starmap([(1, 1), (2, 2)]).delay(),
        add.chunks([(1, 1), (2, 2), (3, 3)], 2).delay(),
    ]


@pytest.mark.parametrize("broker", ["redis", "sqlite"])
def test_workflows_wait_for_the_commit(site, broker):
    @site.run
    def _():
        with rolled_back():
            call_every_workflow()

    assert take_all(site.client.app) == []
    site.start_worker()

    @site.run
    def _():
        with transaction.atomic():
            results = call_every_workflow()
        values = [result.get(timeout=30, interval=0.05) for result in results]
        assert values == [3, 4, 7, 9, [0, 2, 4], 7, 7, 2, 8, [2, 4], [[2, 4], [6]]]


def test_results_and_retries_inside_transactions(site):
    site.start_worker()

    @site.run
    def _():
        with transaction.atomic():
            single = tasks.job.delay("single")
            waits = [
                single.get,
                single.wait,
                app.AsyncResult(single.id).get,
                (tasks.add.s(1, 2) | tasks.add.s(3)).delay().get,
                group(tasks.add.s(1, 2), tasks.add.s(3, 4)).delay().get,
                group(tasks.add.s(1, 2), tasks.add.s(3, 4)).delay().join,
                chord([tasks.add.s(1, 2)], tasks.total.s()).delay().get,
            ]
            for wait in waits:
                with pytest.raises(RuntimeError, match=r"immediately\(\)"):
                    wait(timeout=10)
            with immediately():
                assert tasks.job.delay("immediate").get(timeout=20) == "immediate"
            tasks.look_up.delay("written after the call")
            Item.objects.create(name="written after the call")
        assert single.get(timeout=20) == "single"

        assert tasks.retrying.delay().get(timeout=20) == "retried"
        assert tasks.replacing.delay(with_chain=False).get(timeout=20) == 30
        assert tasks.replacing.delay(with_chain=True).get(timeout=20) == 7

    assert all_that_ran(site) == ["child of attempt 1", "immediate", "single"]
    assert site.ledger.values("found") == [True]


def call_of_each_kind():
    tasks.job.delay("safe")
    tasks.fleeting.delay("durable=False")
    tasks.hasty.delay("on_commit=False")
    tasks.plain.delay("undecorated")
    app.send_task("known elsewhere", ["by name"])
    tasks.plain.delay_on_commit("delay_on_commit")
    with immediately():
        tasks.job.delay("immediately")
        tasks.job.delay_on_commit("asked to wait")


AT_ONCE = ["on_commit=False", "undecorated", "by name", "immediately"]


@pytest.mark.parametrize(
    ("all_tasks", "at_once", "stored", "warnings"),
    [(False, AT_ONCE, 1, 0), ("warn", AT_ONCE, 1, 4), (True, [AT_ONCE[0], AT_ONCE[3]], 4, 0)],
)
def test_what_waits_and_what_gets_a_row(deploy, all_tasks, at_once, stored, warnings):
    site = deploy(safeguards={"ALL_TASKS": all_tasks})

    @site.run
    def _():
        with rolled_back():
            call_of_each_kind()

    assert queued(site) == at_once

    @site.run
    def _():
        from celery_safeguards.models import StoredMessage

        # The others get their rows from a thread, at any moment.
        counts, in_transaction = [], StoredMessage.objects.filter(state="waiting")
        with transaction.atomic():
            transaction.on_commit(lambda: counts.append(in_transaction.count()))
            call_of_each_kind()
        assert counts == [stored]

    assert (len(queued(site)), rows(site)) == (8, [])
    assert site.producer.logs().count("it would wait for the commit") == warnings


@pytest.mark.deployment(
    celery={"beat_schedule": {"tick": {"task": tasks.scoped.name, "schedule": 0.1, "args": [1]}}}
)
def test_beat_sends_safe_tasks_even_with_autocommit_off(site):
    site.start_process(*CELERY, "beat", database_settings={"AUTOCOMMIT": False})
    site.start_worker(pool="solo")
    assert [entry.value for entry in site.ledger.wait_for("ran", 3)][:3] == [1, 1, 1]


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_an_explicit_connection_to_the_apps_broker_is_durable(site, broker):
    @site.run
    def _():
        with left_to_the_relay(), app.connection_for_write() as connection:
            connection.connect()
            commit_call(tasks.job, "connection", connection=connection)
            with app.producer_or_acquire() as producer:
                commit_call(tasks.job, "producer", producer=producer)

    assert rows(site) == ["waiting"] * 2
    site.run(relay_until_idle)
    assert queued(site) == ["connection", "producer"]


@pytest.mark.deployment(proxied=["broker"])
def test_an_explicit_connection_to_another_broker_is_obeyed(site):
    other_url = site.broker.server.url[:-1] + "1"

    @site.run
    def _():
        prefixed = app.connection_for_write(transport_options={"global_keyprefix": "theirs:"})
        for other in (app.connection_for_write(other_url), prefixed):
            with other:
                tasks.job.apply_async(["outside"], connection=other)
                with rolled_back():
                    tasks.job.apply_async(["rolled back"], connection=other)
                commit_call(tasks.job, "inside", connection=other)

    redis = site.broker.server.client()
    assert (redis.llen("celery"), redis.llen("theirs:celery")) == (0, 2)
    redis.execute_command("SELECT", 1)
    assert redis.llen("celery") == 2

    site.broker.proxy.refuse()

    @site.run
    def _():
        prefixed = app.connection_for_write(transport_options={"global_keyprefix": "theirs:"})
        with pytest.raises(BrokerError, match="was not sent to redis://"):
            commit_call(tasks.job, "nowhere", connection=prefixed)

    assert rows(site) == []


@pytest.mark.deployment(
    safeguards={"ALL_TASKS": "warn"},
    app_options={"task_cls": "tests.integration.commit.own_classes:Labelling"},
)
def test_the_warning_names_the_callers_line_and_not_the_base_classes(site):
    @site.run
    def _():
        with rolled_back():
            tasks.plain.delay()
            tasks.plain.delay()

    logs = site.producer.logs()
    assert logs.count("it would wait for the commit") == logs.count("rolled back") == 2
    assert "own_classes.py" not in logs
