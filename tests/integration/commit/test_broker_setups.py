"""Brokers as teams set them up: Sentinel, ACLs, predefined queues, two URLs."""

import contextlib
import time

import pytest
from botocore.exceptions import ClientError
from django.db import transaction
from kombu.transport import SQS

from celery_safeguards.relay import outbox, publisher
from celery_safeguards.relay.loop import Relay
from celery_safeguards.relay.publisher import for_callers
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    commit_call,
    end_leases,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rows,
)
from tests.project import app
from tests.project.probes import pause_at
from tests.support.proxy import Proxy
from tests.support.servers.redis import Sentinel
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


def test_a_silent_sentinel_is_given_up_on(site):
    with Sentinel(site.broker.server) as sentinel, contextlib.closing(Proxy(sentinel.port)) as mute:
        mute.stall()
        urls = [f"sentinel://127.0.0.1:{port}" for port in (mute.port, sentinel.port)]
        options = {"master_name": Sentinel.MASTER, "sentinel_kwargs": {"client_name": "own"}}
        celery = {"broker_url": ";".join(urls), "broker_transport_options": options}

        @site.start_producer(celery=celery).run
        def _():
            commit_call(tasks.job, "found")
            [link] = for_callers(app)._idle
            for node in link.channel.pool.sentinel_manager.sentinels:
                settings = node.connection_pool.connection_kwargs
                assert (settings["socket_timeout"], settings["client_name"]) == (1, "own")

    assert (queued(site), rows(site)) == (["found"], [])


def test_a_connection_that_outlasts_the_lease_causes_no_duplicate(site):
    def commit_with_a_slow_connection():
        link_class = for_callers(app).link_class
        open_link = link_class.open

        def open_slowly(link):
            pause_at("connecting")
            publisher.monotonic = outbox.monotonic = lambda: time.monotonic() + 60
            open_link(link)

        link_class.open = open_slowly
        commit_call(tasks.job, "once")

    with site.hold("connecting") as gate:
        site.producer.begin(commit_with_a_slow_connection)
        gate.wait_for_arrival()
        end_leases(site)
        site.start_producer().run(relay_until_idle)
    site.producer.result()
    assert (queued(site), rows(site)) == (["once"], [])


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
        Relay(app, "default", for_callers(app)).turn()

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

    @producer.run
    def timeout_of_stock_celery():
        channel = app.connection_for_write().default_channel
        return channel.sqs(names[0]).meta.config.read_timeout

    assert timeout_of_stock_celery > 3


def test_a_parked_task_goes_back_to_the_broker_that_workers_read(site):
    elsewhere = site.broker.server.url.removesuffix("0") + "1"
    site.start_worker(celery={"broker_write_url": elsewhere}, safeguards={"REQUEUE_DELAY": 0.1})
    site.client.wait_for_state(site.client.send_task("unknown"), "FAILURE")
    assert rows(site) == ["failed"]
