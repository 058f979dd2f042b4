"""Messages that are malformed, refused or forged."""

import json
import pickle
from pathlib import Path

import pytest
from celery import signature
from kombu.exceptions import DecodeError

from celery_safeguards.message import HEADER
from celery_safeguards.utils.timestamps import END_OF_TIME
from tests.integration.deploy import tasks
from tests.integration.deploy.helpers import HASTY, rows, run_known_task, wait_for_rows

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards=HASTY)

NO_ARGUMENTS = "[[], {}, {}]"


def publish(site, body, headers, content_type="application/json"):
    encoding = "binary" if isinstance(body, bytes) else "utf-8"
    with site.client.app.producer_or_acquire() as producer:
        producer.publish(
            body,
            routing_key="celery",
            content_type=content_type,
            content_encoding=encoding,
            headers=headers,
        )


class Tripwire:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_a_message_that_is_no_task_is_treated_as_stock_celery_treats_it(deploy):
    pickled = pickle.dumps([[Tripwire()], {}, {}]), "application/x-python-serialize"
    bodies = [("{not json", "application/json"), pickled]

    def outcome(site):
        worker = site.start_worker(release="old")
        publish(site, "[[], {}]", {"task": "novelty", "id": "bad-shape"})
        for body, content_type in bodies:
            publish(site, body, {}, content_type)
        publish(site, '{"no": "task"}', {})
        publish(site, NO_ARGUMENTS, {"task": "novelty", "id": "bad-eta", "eta": "soon"})
        run_known_task(site)
        assert not (site.directory / "unpickled").exists()
        complaints = ("unregistered task", "Can't decode", "invalid task", "unknown message")
        task_ids = ["bad-shape", "bad-eta"]
        return [*map(site.client.state, task_ids), *map(worker.logs().count, complaints)]

    site = deploy()
    assert outcome(site) == outcome(deploy(bootstep=False))
    assert rows(site) == {}


@pytest.mark.corner
def test_a_body_that_no_worker_can_decode_fails_like_any_other_and_is_never_unpickled(site):
    worker = site.start_worker(release="old")
    workflow = {"errbacks": [signature("errback")], "chain": [signature("step", task_id="tail")]}
    money = {"__type__": "money", "__value__": "a secret"}
    publish(site, json.dumps([[money], {}, workflow]), {"task": "greet", "id": "typed"})
    publish(site, b"a secret", {"task": "note", "id": "packed", "compression": "application/new"})
    for name in ("note", "novelty"):
        pickled = pickle.dumps([[Tripwire()], {}, {}])
        publish(site, pickled, {"task": name, "id": name}, "application/x-python-serialize")

    for task_id in ("typed", "packed", "note", "tail"):
        assert isinstance(site.client.wait_for_state(task_id, "FAILURE"), DecodeError)
    wait_for_rows(site, failed=4)
    assert site.ledger.wait_for("errback")[0].task_id == "typed"
    assert site.ledger.wait_for("on_failure")[0].value == "DecodeError"
    assert not (site.directory / "unpickled").exists()
    assert "unsupported type 'money'" in worker.logs()
    assert "a secret" not in worker.logs()


def test_a_forged_header_cannot_crash_a_worker_or_keep_a_message_for_ever(site):
    forgeries = [
        {"requeues": -(10**9)},
        {"requeues": 2**31 - 2, "patient_since": END_OF_TIME, "kept_at": END_OF_TIME},
        {"requeues": "many", "misses": 2**31 - 2, "row": 1, "once": 2**63 - 1, "copy": 0},
        {"scopes": ["\0", "\ud800", *map(str, range(5000))], "stamp": 0, "inherited": {"a": []}},
        {"shape": "[1e99]", "routes": {"a": {"queue": 1}}, "v": 99, "later": float("nan")},
    ]
    headers = [*map(json.dumps, forgeries), "[" * 100_000, "\0", 7, {"a": 1}, None]
    worker = site.start_worker(release="old")
    site.database.execute(
        "INSERT INTO celery_safeguards_heartbeat (id, namespace, hostname, abilities, seen_at) "
        f"VALUES (1, 'project', 'garbled', 'not json', {END_OF_TIME})"
    )
    for number, header in enumerate(headers):
        publish(site, NO_ARGUMENTS, {"task": "novelty", "id": f"id-{number}", HEADER: header})
    odd_name = "\x1b[2J\0\ud800'; --" * 100
    publish(site, '[[], {}, {"chain": "a", "errbacks": 1}]', {"task": odd_name, "id": "odd"})
    for task_id in [*(f"id-{number}" for number in range(len(headers))), "odd"]:
        site.client.wait_for_state(task_id, "FAILURE")
    wait_for_rows(site, failed=len(headers) + 1)
    run_known_task(site)
    assert "\x1b" not in worker.logs()


def test_a_message_that_the_database_refuses_fails_loudly_and_alone(site):
    site.database.execute(
        "ALTER TABLE celery_safeguards_message ADD CHECK (task = 'novelty' OR task::int > 0)"
    )
    worker = site.start_worker(release="old", safeguards={"REQUEUE_DELAY": 600})
    task_ids = [site.client.send_task(name) for name in ("novelty", "unstorable", "novelty")]
    site.client.wait_for_state(task_ids[1], "FAILURE")
    worker.wait_for_log("its message cannot be stored (DataError)")
    wait_for_rows(site, parked=2)
