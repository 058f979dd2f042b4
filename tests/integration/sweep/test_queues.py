"""What `revoke_scope` finds in Redis queues, what it leaves, and how it ends what it takes."""

import json
import uuid

import pytest
from celery import chain, chord
from django.db import transaction

from celery_safeguards import now, safe_task
from celery_safeguards.tasks import revoke_scope
from tests.integration.sweep import tasks
from tests.integration.sweep.helpers import (
    SIDE_QUEUE,
    cancel,
    entries,
    leftovers,
    pause,
    queued_ids,
)
from tests.integration.tracking.helpers import wait_for_states
from tests.support.client import Client
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], celery=SIDE_QUEUE)

SEND = "tests.integration.sweep.tasks.send"


@pytest.mark.corner
@pytest.mark.deployment(
    celery={
        "broker_transport_options": {
            "global_keyprefix": "shop:",
            "priority_steps": list(range(10)),
            "sep": "/",
        },
        "task_queues": {"celery": {}, "declared": {"exchange": "x", "routing_key": "declared"}},
        "result_extended": True,
    }
)
def test_a_worker_sweeps_every_known_queue_and_priority(site):
    gate = site.hold("judging")
    site.start_worker(pool="solo", queues=["by-heartbeat"])
    wait_until(lambda: site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat"))
    site.client.send_task("tests.integration.sweep.tasks.gated", 9, "gate", queue="by-heartbeat")
    gate.wait_for_arrival()
    site.start_worker(queues=["control"])
    redis = site.broker.redis.client()
    events = redis.pubsub(ignore_subscribe_messages=True)
    events.psubscribe("*task.revoked")

    @site.run
    def sent():
        def send_everywhere(campaign):
            return {
                **{
                    f"celery/{p}": tasks.send.apply_async([campaign], priority=p).id for p in (1, 9)
                },
                "celery": tasks.send.apply_async([campaign], countdown=600, compression="zlib").id,
                "declared": tasks.send.apply_async([campaign], queue="declared").id,
                "by-heartbeat": tasks.send.apply_async([campaign], queue="by-heartbeat").id,
                "side": tasks.routed.delay(campaign).id,
            }

        other, revoked, cutoff = send_everywhere('é"11'), send_everywhere('é"1'), now()
        resumed = send_everywhere('é"1')
        arguments = (['campaign:é"1'], {"created_before": cutoff})
        return other, revoked, resumed, revoke_scope.apply_async(*arguments, queue="control").id

    other, revoked, resumed, sweep = sent
    assert site.client.wait_for_state(sweep, "SUCCESS") == len(revoked)
    for key, task_id in revoked.items():
        assert queued_ids(site, f"shop:{key}") == [other[key], resumed[key]]
        assert "was revoked with cutoff" in str(site.client.wait_for_state(task_id, "REVOKED"))
        assert site.ledger.values("skipped", "queue", value=task_id) == [key.partition("/")[0]]
        assert site.ledger.count("revoked", value=task_id) == 1
        assert site.client.app.backend.get_task_meta(task_id)["args"] == ['é"1']
        assert redis.ttl(f"celery-task-meta-{task_id}") > 0
        wait_until(events.get_message, "an event for each")
    assert leftovers(site) == []


@pytest.mark.corner
@pytest.mark.deployment(safeguards={"RENAMED": {"old.send": SEND}})
def test_unstamped_messages_go_by_their_arguments_under_none_alone(site):
    old = Client({**site.broker.settings(), "task_protocol": 1})
    unstamped = [
        site.client.send_task(SEND, 1),
        site.client.send_task(SEND, kwargs={"campaign": 1}, compression="gzip"),
        site.client.send_task("old.send", 1),
        old.send_task(SEND, 1),
    ]
    kept = [
        site.client.send_task(SEND, 2, "campaign:1"),
        site.client.send_task(SEND),
        site.client.send_task("tests.integration.sweep.tasks.plain", 1, "campaign:1"),
        site.client.send_task("unknown", 1),
        old.send_task(SEND, 2),
    ]
    old.close()
    stamped = site.start_producer(celery={"task_protocol": 1}).run(lambda: tasks.send.delay(1))

    assert site.run(pause, 1) == 1
    assert queued_ids(site) == unstamped + kept
    assert site.run(cancel, 1) == len(unstamped)
    assert queued_ids(site) == kept
    assert site.ledger.values("revoked") == [stamped, *unstamped]
    assert {site.client.state(task_id) for task_id in (stamped, *unstamped)} == {"REVOKED"}


@pytest.mark.deployment(celery={"accept_content": ["json", "pickle"]})
def test_what_it_may_not_or_cannot_read_is_left_untouched(site):
    @site.run
    def _():
        tasks.send.apply_async([1, tasks.Trap()], serializer="pickle")
        tasks.send.delay(1)
        tasks.routed.queue = "by-attribute"

    redis = site.broker.redis.client()
    pickled, readable = map(json.loads, entries(site))
    odd = [
        {**pickled, "headers": {}},
        {**readable, "content-type": "application/x-yaml"},
        {**readable, "content-type": None},
        {**readable, "body": "bm90IGpzb24="},
        {**readable, "headers": {**readable["headers"], "id": None}},
        [],
    ]
    redis.lpush("celery", b"", b"\xff not json", *map(json.dumps, odd))
    redis.set("by-attribute", "not a list")
    before = entries(site)

    assert site.run(cancel, 1) == 1
    assert entries(site) == before[:1] + before[2:]
    assert site.ledger.count("unpickled") == 0
    assert "from queue by-attribute (ResponseError: WRONGTYPE" in site.producer.logs()


@pytest.mark.deployment(backend=None)
def test_an_id_may_be_a_uuid_or_a_number(site):
    task_ids = [uuid.uuid4(), 42]
    for task_id in task_ids:
        site.client.send_task(SEND, 1, task_id=task_id)
    assert site.run(cancel, 1) == 2
    assert site.ledger.values("revoked") == list(map(str, task_ids))
    assert entries(site) == []


@pytest.mark.corner
def test_the_lists_of_another_redis_transport_are_left_alone(site):
    task_id = site.client.send_task(SEND, 1)
    other = site.start_producer(celery={"broker_transport": f"{__package__}.transport:Transport"})
    assert other.run(cancel, 1) == 0
    assert queued_ids(site) == [task_id]
    assert site.run(cancel, 1) == 1


def test_workflows_end_and_locks_are_freed(site):
    @site.run
    def sent():
        tail = chain(tasks.send.si(1), tasks.plain.si()).delay()
        body = chord([tasks.send.si(1), tasks.send.si(1)], tasks.plain.si()).delay()
        return tail.id, body.id, tasks.single.delay(1).id

    assert site.run(pause, 1) == 4
    assert [site.client.state(task_id) for task_id in sent] == ["REVOKED", "FAILURE", "REVOKED"]
    assert site.broker.redis.client().keys("SINGLETONLOCK*") == []


def test_a_swept_duplicate_leaves_the_result_of_the_copy_that_ran(site):
    charge, succeeded = site.run(lambda: [tasks.charge.delay(1).id, tasks.send.delay(1).id])
    first, second = entries(site)
    duplicate = json.loads(first)
    marks = json.loads(duplicate["headers"]["safeguards"])
    duplicate["headers"]["safeguards"] = json.dumps({**marks, "copy": 1})
    worker = site.start_worker()
    site.client.wait_for_state(charge, "FAILURE")
    site.client.wait_for_state(succeeded, "SUCCESS")
    wait_for_states(site, errored=1, succeeded=1)
    worker.kill()
    site.broker.redis.client().lpush("celery", json.dumps(duplicate), second)

    assert site.run(pause, 1) == 2
    assert [site.client.state(charge), site.client.state(succeeded)] == ["FAILURE", "SUCCESS"]
    assert site.ledger.values("skipped", "cause", value=charge) == ["duplicate"]


def test_nothing_is_taken_on_a_cutoff_that_could_roll_back_or_where_scripts_are_refused(site):
    @site.run
    def task_id():
        sent = tasks.send.delay(1)
        with transaction.atomic():
            assert pause(1) == 0
            transaction.set_rollback(True)
        return sent

    assert queued_ids(site) == [task_id]
    site.broker.redis.client().execute_command("ACL SETUSER default -@scripting")
    assert site.run(pause, 1) == 0
    assert queued_ids(site) == [task_id]
    assert "Workers will skip its revoked tasks" in site.producer.logs()


def test_another_apps_tasks_are_left_even_if_a_scope_has_the_same_name(site):
    def send_theirs():
        @safe_task(name="billing.routed", scope="campaign:{campaign}")
        def bill(campaign):
            pass

        return bill.delay(1)

    theirs = site.start_producer(safeguards={"NAMESPACE": "billing"}).run(send_theirs)
    site.run(lambda: tasks.routed.delay(1))
    assert site.run(pause, 1) == 1
    assert queued_ids(site, "side") == [theirs]
