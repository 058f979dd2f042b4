"""What reaches the broker is the message that stock Celery would have sent."""

from datetime import datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from celery import signature
from django.db import transaction
from hypothesis import example, given
from hypothesis import strategies as st
from kombu import Exchange, Queue, binding
from kombu.exceptions import EncodeError

from celery_safeguards.message import HEADER
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    commit_call,
    left_to_the_relay,
    queued,
    relay_until_idle,
    rows,
    take_all,
)
from tests.project import app

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks])]

TOPICS = Exchange("topics", "topic")
ROUTES = [
    ("celery", {}),
    ("other", {"queue": "other"}),
    ("news", {"queue": Queue("news", TOPICS, "news.#"), "routing_key": "news.sport"}),
    (
        "both",
        {
            "queue": Queue("both", [binding(TOPICS, "a"), binding(TOPICS, "b")], max_priority=9),
            "exchange": "topics",
            "exchange_type": "topic",
            "routing_key": "b",
        },
    ),
]
FAR_OFF = datetime(2100, 1, 1, tzinfo=timezone.utc)

texts = st.text(max_size=8) | st.sampled_from(["\0", "it's \\ %s \t\n", "😀"])
plain = st.none() | st.booleans() | st.integers(-(2**31), 2**31) | texts
rich = st.binary(max_size=8) | st.datetimes() | st.uuids() | st.decimals(-9, 9, places=2)
names = st.sampled_from(["tenant", "x-trace", "é"])


def nested(leaves):
    return st.recursive(
        leaves, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=4
    )


arguments = st.tuples(st.sampled_from(["json", "pickle"]), nested(plain | rich)) | st.tuples(
    st.sampled_from(["msgpack", "yaml"]), nested(plain | st.binary(max_size=8))
)
header_values = plain | st.sampled_from([b"\xff\0", Decimal("1.5"), datetime(2030, 1, 2, 3, 4, 5)])
links = st.just({"task": "note", "args": [1], "kwargs": {}, "options": {"task_id": "linked"}})
options = st.fixed_dictionaries(
    {},
    optional={
        "compression": st.sampled_from(["gzip", "bzip2"]),
        "headers": st.dictionaries(names, header_values),
        "stamps": st.dictionaries(st.sampled_from(["batch", "owner"]), texts),
        "priority": st.integers(0, 9),
        "countdown": st.integers(0, 10**6),
        "expires": st.integers(600, 10**6) | st.just(FAR_OFF),
        "link": links,
        "link_error": links,
        "time_limit": st.integers(1, 99),
        "shadow": st.just("alias"),
        "delivery_mode": st.sampled_from([1, 2]),
        "ignore_result": st.booleans(),
    },
)


def send(path, value, options):
    app.now = lambda: FAR_OFF - timedelta(days=30)
    options = {**options, "task_id": "the id", "reply_to": "the caller"}
    stamps = options.pop("stamps", None)
    for name in options.keys() & {"link", "link_error"}:
        if options["serializer"] == "yaml":  # It cannot represent a signature.
            del options[name]
        else:
            options[name] = signature(options[name])
    call = tasks.job.signature([value], **options)
    if stamps:
        call.stamp(**stamps)
        call.options["stamped_headers"].sort()
    if path == "outside":
        call.delay()
    elif path == "inside":
        with transaction.atomic():
            call.delay()
    else:
        with left_to_the_relay(), transaction.atomic():
            call.delay()
        relay_until_idle()


def send_as_stock(value, options):
    """Past the hook, which is all that stands between this process and stock Celery."""
    app.send_task = type(app).send_task.__wrapped__.__get__(app)
    try:
        send("outside", value, options)
    finally:
        del app.send_task


def essence(message):
    properties = {**message.properties, "delivery_tag": None, "application_headers": None}
    return {
        "body": message.body,
        "type": (message.content_type, message.content_encoding),
        "headers": {name: value for name, value in message.headers.items() if name != HEADER},
        "route": [message.delivery_info[name] for name in ("exchange", "routing_key")],
        # The relay counts the time to live again, by the real clock.
        "has_expiration": properties.pop("expiration", None) is not None,
        "properties": properties,
    }


@pytest.mark.parametrize(("database", "broker"), [("postgres", "redis"), ("mysql", "rabbitmq")])
def test_each_path_sends_stock_celerys_message(site, database, broker):
    @given(arguments, options, st.sampled_from(ROUTES))
    @example(("json", "\0'é" * 200_000), {}, ROUTES[0])
    @example(("pickle", bytes(range(256)) * 20_000), {}, ROUTES[0])
    @example(("json", [FAR_OFF, UUID(int=1), Decimal("0.10"), b"\xff"]), {}, ROUTES[0])
    def compare(argument, options, route):
        (serializer, value), (queue, routing) = argument, route
        options = {**options, **routing, "serializer": serializer}

        @site.run
        def _():
            for path in ("outside", "inside", "relay"):
                send(path, value, options)
            send_as_stock(value, options)

        *ours, stock = take_all(site.client.app, queue)
        assert HEADER not in stock.headers
        assert [essence(message) for message in ours] == [essence(stock)] * 3
        for direct in ours[:2]:
            assert direct.properties.get("expiration") == stock.properties.get("expiration")

    compare()


def test_arguments_are_as_they_were_at_the_call(site):
    @site.run
    def _():
        value, headers = ["at the call"], {"context": ["at the call"]}
        with transaction.atomic():
            tasks.job.apply_async([value], headers=headers)
            value[0] = headers["context"][0] = "changed"
            with pytest.raises(EncodeError):
                tasks.job.delay(object())
            with pytest.raises(TypeError):
                tasks.job.apply_async(["bad header"], headers={"context": object()})
            with pytest.raises(TypeError):
                tasks.job.delay("too", "many")
            tasks.job.delay("unspoiled")

    first, second = take_all(site.client.app)
    assert first.payload[0][0] == first.headers["context"] == ["at the call"]
    assert second.payload[0] == ["unspoiled"]


@pytest.mark.deployment(database="mysql")
def test_a_task_too_big_for_mysql_does_not_fail_its_transaction(site):
    [(limit,)] = site.database.execute("SELECT @@max_allowed_packet")

    @site.run
    def _():
        with transaction.atomic():
            tasks.job.delay("x" * limit)
            tasks.job.delay("small")

    assert sorted(map(len, queued(site))) == [5, limit]
    assert "max_allowed_packet" in site.producer.logs()


@pytest.mark.deployment(celery={"task_send_sent_event": True, "task_protocol": 1})
@pytest.mark.deployment(broker="rabbitmq")
def test_protocol_1_and_sent_events(site):
    with site.client.app.connection_for_write() as connection:
        Queue("events", Exchange("celeryev", "topic"), "#").declare(
            channel=connection.default_channel
        )

    @site.run
    def ids():
        with transaction.atomic():
            tasks.job.delay("rolled back")
            transaction.set_rollback(True)
        direct = commit_call(tasks.job, "direct")
        with left_to_the_relay():
            relayed = commit_call(tasks.job, "relayed")
        relay_until_idle()
        return [direct, relayed]

    assert [message.payload["id"] for message in take_all(site.client.app)] == ids
    events = [message.payload for message in take_all(site.client.app, "events")]
    assert [(event["type"], event["uuid"]) for event in events] == [("task-sent", i) for i in ids]
    assert rows(site) == []
