"""Brokers as teams set them up: Sentinel, ACLs, predefined queues, two URLs."""

import contextlib
import threading

import pytest
from botocore.exceptions import ClientError
from django.db import transaction
from kombu.transport import SQS

from celery_safeguards.relay import outbox
from celery_safeguards.relay.loop import Relay
from celery_safeguards.relay.publisher import for_callers
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    BRIEFLY,
    TABLE,
    commit_call,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rows,
    seconds_for,
)
from tests.project import app
from tests.support.proxy import Proxy
from tests.support.servers.redis import Sentinel
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


@pytest.mark.deployment(hangs=["broker"])
def test_a_silent_sentinel_is_given_up_on_after_the_users_time_out(site):
    with Sentinel(site.broker.server) as sentinel, contextlib.closing(Proxy(sentinel.port)) as mute:
        mute.stall()
        urls = [f"sentinel://127.0.0.1:{port}" for port in (mute.port, sentinel.port)]
        options = {"master_name": Sentinel.MASTER, "sentinel_kwargs": {"socket_timeout": 0.5}}
        celery = {"broker_url": ";".join(urls), "broker_transport_options": options}
        producer = site.start_producer(celery=celery)
        assert producer.run(lambda: seconds_for(commit_call, tasks.job, "found")) < BRIEFLY
        wait_until(lambda: rows(site) == [])

    assert queued(site) == ["found"]


@pytest.mark.deployment(proxied=["broker"], safeguards={"RELAY_AFTER": 0})
def test_a_connection_that_outlasts_the_lease_causes_no_duplicate(site):
    # The relay below has another spelling, so the broker must have seen this one.
    site.start_producer().run(lambda: tasks.job.apply_async(["hello"], queue="other"))
    site.run(lambda: setattr(outbox, "LEASE", outbox.LEASE_MARGIN + 2))
    site.broker.proxy.stall()
    site.run(lambda: commit_call(tasks.job, "once"))
    site.database.execute(f"UPDATE {TABLE} SET due_at = 0, owner = 1")  # Another took it, and died.
    site.start_producer(celery=site.broker.settings(direct=True)).run(relay_until_idle)
    assert (queued(site), rows(site)) == (["once"], [])
    # It learns of the loss at its next renewal.
    wait_until(
        lambda: site.run(
            lambda: (
                not any(t.name == "safeguards-job" and not t.daemon for t in threading.enumerate())
            )
        )
    )
    site.broker.proxy.restore()
    site.producer.wait_for_log("again.")
    assert queued(site) == []


def test_a_full_redis_spends_no_attempts_of_a_user_with_few_keys(site):
    redis = site.broker.server.client()
    redis.execute_command("ACL SETUSER narrow on >secret +@all &* ~celery* ~_kombu* ~unacked*")
    url = site.broker.server.url.replace("//", "//narrow:secret@")
    producer = site.start_producer(celery={"broker_url": url})
    redis.config_set("maxmemory", 1)

    @producer.run
    def _():
        with left_to_the_relay():
            commit_call(tasks.job, "waits")
        Relay(app, "default", for_callers(app)).step()

    assert rows(site, "state, attempts") == [("waiting", 0)]
    redis.config_set("maxmemory", 0)
    wait_until(lambda: producer.run(relay_until_idle) or rows(site) == [])
    assert queued(site) == ["waits"]


@pytest.mark.corner
@pytest.mark.deployment(broker="sqs")
def test_a_predefined_sqs_queue_that_fails_holds_up_no_other(site):
    with site.client.app.connection_for_write() as connection:
        sqs = connection.default_channel.sqs()
        names = [f"{site.broker.space}-{name}" for name in ("celery", "failing")]
        queues = {name: {"url": sqs.create_queue(QueueName=name)["QueueUrl"]} for name in names}
    producer = site.start_producer(
        celery={"broker_transport_options": {"predefined_queues": queues}}
    )

    @producer.run
    def _():
        put = SQS.Channel._put

        def put_or_fail(channel, queue, *args, **kwargs):
            if queue == "failing":
                raise ClientError({"ResponseMetadata": {"HTTPStatusCode": 500}}, "SendMessage")
            return put(channel, queue, *args, **kwargs)

        SQS.Channel._put = put_or_fail
        with transaction.atomic():
            tasks.job.apply_async(["stuck"], queue="failing")
            tasks.job.delay("behind it")

    wait_until(lambda: producer.run(relay_until_idle) or len(rows(site)) == 1)
    assert rows(site, "queue, attempts") == [("failing", 0)]


def test_a_parked_task_goes_back_to_the_broker_that_workers_read(site):
    elsewhere = site.broker.server.url.removesuffix("0") + "1"
    site.start_worker(celery={"broker_write_url": elsewhere}, safeguards={"REQUEUE_DELAY": 0.1})
    site.client.wait_for_state(site.client.send_task("unknown"), "FAILURE")
    assert rows(site) == ["failed"]
