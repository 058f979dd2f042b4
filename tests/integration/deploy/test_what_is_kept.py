"""Which messages a worker keeps, and how they come back."""

import json
import uuid
from datetime import datetime, timedelta, timezone

import pytest
from celery import chain, chord, signature
from kombu import Exchange, Queue
from kombu.common import Broadcast

from tests.integration.deploy import tasks
from tests.integration.deploy.helpers import PATIENT, rows, run_known_task, wait_for_rows
from tests.support.deployment import CELERY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards=PATIENT)


def test_stock_celery_loses_what_these_tests_keep(deploy):
    site = deploy(plugin=False, tasks=[])
    site.start_worker()
    for task_id in (site.client.send_task("novelty"), site.client.send_task("note", 1, 2)):
        site.client.wait_for_state(task_id, "FAILURE")


@pytest.mark.corner
@pytest.mark.parametrize("protocol", [1, 2])
def test_an_unknown_name_is_kept_however_it_was_sent(deploy, protocol):
    site = deploy(celery={"task_protocol": protocol})
    old = site.start_worker(release="old")

    @site.run
    def task_ids():
        errback = tasks.errback.s()
        return [
            tasks.novelty.delay("a secret"),
            tasks.scoped.delay(1),
            tasks.novelty.app.send_task("novelty", ["by name"]),
            chain(tasks.step.s(), tasks.novelty.s(), tasks.step.s()).on_error(errback).delay(),
            chord([tasks.novelty.si("member"), tasks.step.s()], tasks.step.s()).delay(),
            chord([tasks.step.s(), tasks.step.s()], tasks.novelty.si("body")).delay(),
        ]

    wait_for_rows(site, parked=6)
    assert {site.client.state(task_id) for task_id in task_ids} == {"PENDING"}
    site.ledger.wait_for("parked", 6)
    assert old.logs().count("Keeping novelty tasks from queue celery") == 1
    assert "a secret" not in old.logs()
    site.start_worker()
    for task_id in task_ids:
        site.client.wait_for_state(task_id, "SUCCESS")
    assert sorted(site.ledger.values("novelty")) == [
        "a secret",
        "body",
        "by name",
        "done",
        "member",
    ]
    assert site.ledger.count("errback") == 0


@pytest.mark.corner
@pytest.mark.deployment(backend=None)
def test_an_id_that_is_a_uuid_or_a_number_is_kept_and_comes_back_the_same(site):
    task_ids = [uuid.uuid4(), 42]
    old = site.start_worker(release="old", pool="solo")
    for task_id in task_ids:
        site.client.send_task("tell_id", task_id=task_id)
    wait_for_rows(site, parked=2)
    old.kill()
    site.start_worker(pool="solo")
    site.ledger.wait_for("id", 2)
    assert sorted(site.ledger.values("id")) == sorted(map(repr, task_ids))


def test_what_beat_sends_is_kept(site):
    site.start_worker(release="old")
    schedule = {"often": {"task": "novelty", "schedule": 0.2}}
    beat = site.start_process(*CELERY, "beat", celery={"beat_schedule": schedule})
    site.ledger.wait_for("parked", 2)
    beat.kill()
    site.start_worker()
    for task_id in site.ledger.values("parked", "task_id"):
        site.client.wait_for_state(task_id, "SUCCESS")


@pytest.mark.corner
def test_a_task_registered_late_is_known_and_a_name_imports_nothing(site):
    (site.directory / "trap.py").write_text("open('imported', 'w')")
    site.start_worker(release="old")
    site.client.send_task("trap.task")
    early = site.client.send_task("novelty", 1)
    wait_for_rows(site, parked=2)
    site.client.app.control.broadcast("learn_novelty")
    wait_until(lambda: site.client.state(early) != "PENDING")
    wait_for_rows(site, parked=1)
    assert not (site.directory / "imported").exists()


@pytest.mark.corner
@pytest.mark.parametrize(("first", "second"), [("old", "new"), ("new", "old")])
def test_arguments_that_do_not_fit_wait_for_a_worker_that_they_fit(site, first, second):
    worker = site.start_worker(release=first)
    send = site.client.app.send_task
    misfits = {
        "old": [
            ("greet", ["a secret"], {"politely": True}),
            ("export", ["a secret"]),
            ("class_based", ["a secret", 2]),
        ],
        "new": [
            ("export", ["a secret", 2]),
            ("export", ["a secret"], {"legacy": 2}),
        ],
    }[first]
    task_ids = [send(*misfit).id for misfit in misfits]
    site.ledger.wait_for("parked", len(task_ids))
    assert "its arguments do not fit" in worker.logs()
    assert "a secret" not in worker.logs()

    assert site.client.wait_for_state(send("injected", [1]).id, "SUCCESS") == ["session", 1]
    assert site.client.wait_for_state(send("untyped", [], {"tenant": 1}).id, "SUCCESS") == "ran"
    assert str(site.client.wait_for_state(send("broken").id, "FAILURE")) == "from the body"
    assert rows(site) == {"parked": len(task_ids)}

    site.start_worker(release=second)
    assert {site.client.wait_for_state(task_id, "SUCCESS") for task_id in task_ids} == {second}


@pytest.mark.corner
@pytest.mark.parametrize("protocol", [1, 2])
def test_renamed_tasks_run_and_retired_ones_end(deploy, protocol):
    renamed = {"oldest": "older", "older": "novelty", "note": "not_yet", "was": "gone"}
    site = deploy(celery={"task_protocol": protocol})
    site.start_worker(release="old")
    waiting = [site.client.send_task(name, name) for name in ("oldest", "gone")]
    wait_for_rows(site, parked=2)
    worker = site.start_worker(
        queues=["celery", "new"], safeguards={"RENAMED": renamed, "RETIRED": ["gone", "greet"]}
    )
    assert site.client.wait_for_state(waiting[0], "SUCCESS") == "new"
    site.client.wait_for_state(waiting[1], "REVOKED")

    app = site.client.app
    tail = chain(*(signature(n, app=app, queue="new") for n in ("was", "step")), app=app).delay()
    site.client.wait_for_state(tail.id, "REVOKED")
    site.client.wait_for_state(site.client.send_task("greet", "Ada", queue="new"), "REVOKED")
    # The new name has not arrived here, so the old one still runs.
    run_known_task(site, "new")
    worker.wait_for_log("its name is listed in RETIRED", count=3)
    assert worker.logs().count("RETIRED") == 3
    wait_for_rows(site)


@pytest.mark.corner
@pytest.mark.parametrize("broker", ["redis", "rabbitmq", "sqs"])
def test_a_message_comes_back_as_it_was(deploy, broker):
    site = deploy(celery={"accept_content": ["json", "pickle", "msgpack"]})
    start = datetime.now(timezone.utc)
    options = {
        "args": ["é\0"],
        "kwargs": {"nested": {"a": [1]}},
        "retries": 2,
        "priority": 6,
        "eta": start,
        "expires": start + timedelta(hours=1),
        "group_id": "a-group",
        "root_id": "a-root",
        "time_limit": 60,
        "headers": {"tenant": {"name": "acme"}},
        "link": signature("step", ["linked"], immutable=True),
    }
    forms = [{}, {"compression": "zlib"}, {"serializer": "pickle"}, {"serializer": "msgpack"}]
    site.start_worker(release="old", pool="solo")
    for form in forms:
        site.client.app.send_task("describe", **options, **form)
    wait_for_rows(site, parked=len(forms))
    site.start_worker(queues=["celery", "direct"], pool="solo")
    direct = site.client.app.send_task("describe", **options, queue="direct").id
    site.ledger.wait_for("step", len(forms) + 1, timeout=90)
    [expected] = site.ledger.values("described", task_id=direct)
    assert expected["tenant"] == {"name": "acme"}
    assert site.ledger.values("described") == [expected] * (len(forms) + 1)


@pytest.mark.corner
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_message_returns_to_its_own_queue_alone(deploy, broker):
    topic = Exchange("events", "topic")
    queues = [Queue("celery"), Queue("mine", topic, "a.*"), Queue("theirs", topic, "*.b")]
    site = deploy(celery={"task_queues": [*queues, Broadcast("everyone")]})
    with site.client.app.connection_for_write() as connection:
        for queue in queues:
            queue.declare(channel=connection.default_channel)
    old = site.start_worker(release="old", queues=["mine", "everyone"])
    site.client.send_task("retrying", exchange="events", routing_key="a.b", queue="mine")
    wait_for_rows(site, parked=1)

    # Every worker has a copy of a broadcast, so there is nobody to keep it for.
    with site.client.app.producer_or_acquire() as producer:
        everyone = Exchange("everyone", "fanout")
        headers = {"task": "novelty", "id": "broadcast"}
        producer.publish(
            [[], {}, {}], "celery", exchange=everyone, declare=[everyone], headers=headers
        )
    site.client.wait_for_state("broadcast", "FAILURE")
    assert rows(site) == {"parked": 1}
    old.kill()

    site.start_worker(queues=["mine"])
    site.ledger.wait_for("retried")
    assert [site.client.queue_length(name) for name in ("theirs", "celery")] == [1, 0]


def test_an_argument_of_a_type_that_the_old_release_lacks_does_not_lose_the_task(site):
    site.start_worker(release="old")
    body = json.dumps([[{"__type__": "money", "__value__": "5 EUR"}], {}, {}])
    with site.client.app.producer_or_acquire() as producer:
        producer.publish(
            body,
            routing_key="celery",
            content_type="application/json",
            content_encoding="utf-8",
            headers={"task": "novelty", "id": "an-id"},
        )
    wait_for_rows(site, parked=1)


@pytest.mark.parametrize("protocol", [1, 2])
def test_an_old_worker_routes_a_step_that_it_has_never_heard_of(deploy, protocol):
    site = deploy(celery={"task_protocol": protocol})
    routes = {"task_routes": {"novelty": {"queue": "novelties"}, "rep*": {"queue": "reports"}}}
    site.start_worker(release="old")

    @site.start_producer(celery=routes).run
    def task_ids():
        step = tasks.step.s
        return [
            chain(step(), tasks.novelty.s()).delay(),
            chain(step(), step(), tasks.reports.s()).delay(),
            chord([step(), step()], tasks.reports.s()).delay(),
            tasks.step.apply_async(link=tasks.novelty.s()),
        ]

    wait_until(lambda: [site.client.queue_length(q) for q in ("novelties", "reports")] == [2, 2])
    assert rows(site) == {}
    site.start_worker(queues=["novelties", "reports"], celery=routes)
    for task_id in task_ids:
        site.client.wait_for_state(task_id, "SUCCESS")
