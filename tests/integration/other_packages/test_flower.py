"""Flower, through its HTTP API."""

import json
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from django.db import transaction

from celery_safeguards import revoke
from tests.integration.commit.helpers import rolled_back, rows, wait_for_a_relay
from tests.integration.other_packages import tasks
from tests.integration.tracking.helpers import wait_for_states
from tests.support.deployment import CELERY
from tests.support.ports import HOST, Port, is_listening
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(
    tasks=[tasks], celery={"task_send_sent_event": True, "worker_send_task_events": True}
)


@pytest.fixture
def flower(site):
    port = Port()
    command = (*CELERY, "flower", f"--address={HOST}", f"--port={port.number}")
    process = site.start_process(*command, env={"FLOWER_UNAUTHENTICATED_API": "true"})
    process.wait_until_ready(lambda: is_listening(port.number))
    with site.broker.redis.client() as redis:
        wait_until(redis.pubsub_numpat, "Flower to listen for events")

    def call(path, body=None):
        request = Request(f"http://{HOST}:{port.number}/api/{path}", body)
        with build_opener(ProxyHandler({})).open(request, timeout=30) as response:
            return json.load(response)

    yield call
    port.release()


def test_what_it_shows_and_what_its_revoke_does(site, flower):
    def states():
        return {task_id: task["state"] for task_id, task in flower("tasks").items()}

    site.start_worker(release="old")
    wait_for_a_relay(site)

    @site.run
    def _():
        def call(value, **options):
            tasks.job.apply_async([value], task_id=value, **options)

        with rolled_back():
            call("rolled back")
        with transaction.atomic():
            call("held", countdown=3600)
            call("skipped")
            revoke("order:skipped")
            tasks.newer.apply_async(task_id="parked")
            call("committed")

    expected = {"skipped": "REVOKED", "parked": "PENDING", "committed": "SUCCESS"}
    wait_until(lambda: states() == expected, show=states)
    assert flower("task/info/skipped")["name"] == "job"
    wait_until(lambda: sorted(rows(site)) == ["held", "parked"])

    gate = site.hold("terminated")
    site.run(lambda: tasks.job.apply_async(["terminated"], task_id="terminated"))
    gate.wait_for_arrival()
    flower("task/revoke/terminated?terminate=true", b"")
    wait_for_states(site, held=1, parked=1, succeeded=1, revoked=2)

    flower("task/revoke/held", b"")
    wait_for_states(site, parked=1, succeeded=1, revoked=3)
