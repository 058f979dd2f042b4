from functools import partial

import pytest
from celery import Celery
from hypothesis import given
from hypothesis import strategies as st
from kombu import Exchange, Queue, binding

from celery_safeguards import routing
from celery_safeguards.compat import recorder
from celery_safeguards.message import load_declaration

TOPIC, DIRECT = Exchange("topic", "topic"), Exchange("direct", "direct")
QUEUES = [
    Queue("one word", TOPIC, "a.*"),
    Queue("any", TOPIC, "b.#"),
    Queue("exact", DIRECT, "a.*"),
    Queue("both", [binding(TOPIC, "c"), binding(DIRECT, "c")]),
    Queue("odd", [binding(TOPIC, None), binding(TOPIC, b"a.*"), binding("topic", "c")]),
    Queue("not delayed", Exchange("plain", "direct"), "c"),
    Queue("all", Exchange("fanout", "fanout")),
]
DELAYS = "celery_delayed_27"


def delayed(seconds, key):
    return ".".join([*f"{seconds:028b}", key])


@pytest.mark.parametrize(
    ("exchange", "key", "names"),
    [
        ("topic", "a.x", ["one word"]),
        ("topic", "a.x.y", []),
        ("topic", "aax", []),
        ("topic", "b.x.y", ["any"]),
        ("direct", "a.x", []),
        ("direct", "a.*", ["exact"]),
        ("topic", "c", ["both"]),
        ("direct", "c", ["both"]),
        ("fanout", "anything", ["all"]),
        ("unknown", "c", []),
        (DELAYS, delayed(5, delayed(9, "c")), ["both"]),
    ],
)
def test_a_message_reaches_the_queues_that_are_bound_to_its_key(exchange, key, names):
    assert [queue.name for queue in routing.bound_queues(QUEUES, exchange, key)] == names


@given(st.integers(0, 2**28 - 1), st.integers(-10, 2**29), st.text("01.ab", max_size=20))
def test_a_native_delay_only_gets_shorter(asked, left, key):
    shorter = routing.delayed_at_most(left, DELAYS, delayed(asked, key))
    assert shorter == delayed(min(asked, max(left, 0)), key)
    assert routing.delayed_at_most(left, "other", delayed(asked, key)) == delayed(asked, key)


@pytest.mark.parametrize(
    ("queues", "options", "is_declared"),
    [
        ([Queue("q", TOPIC, "k")], {}, True),
        ([Queue("q", TOPIC, "k")], {"declare": []}, False),
        ([Queue("q", TOPIC, "k", exclusive=True)], {}, False),
        ([Queue("q", TOPIC, "k", expires=60)], {}, False),
        ([Queue("q", TOPIC, "k"), Queue("r", TOPIC, "#")], {}, False),
    ],
)
def test_a_route_by_key_declares_only_one_lasting_queue(queues, options, is_declared):
    with Celery(broker="memory://", set_as_current=False) as app:
        app.conf.task_queues = [Queue("celery"), *queues]
        route = {"exchange": "topic", "routing_key": "k", **options}
        send = partial(app.send_task, "job")
        message = recorder.record(send, app, "job", app.connection_for_write(), route).message
    declared = [load_declaration(each).name for each in message.declare]
    assert (message.queue, "q" in declared) == ("q", is_declared)
