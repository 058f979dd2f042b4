"""Which parked rows a relay sends, and when it looks at the others again."""

import time

import pytest
from celery import Celery
from kombu import Queue

from celery_safeguards.db.capabilities import MAX_BLIND_MISSES, undecoded_call
from celery_safeguards.message import JSON
from celery_safeguards.relay import parked, publisher
from celery_safeguards.relay.loop import Relay
from celery_safeguards.relay.unread import routed_queues
from celery_safeguards.utils.timestamps import span
from tests.project.celery import app
from tests.support.operations import beat, column, now, safeguards, store

pytestmark = pytest.mark.django_db(databases="__all__")

QUEUE = "backlog"


@pytest.fixture
def queue():
    with app.connection_for_write() as connection, connection.SimpleQueue(QUEUE) as opened:
        yield opened
        opened.clear()


@pytest.fixture
def relay(queue):
    """Sends what is due, and returns how long the queue then is."""
    app.set_current()
    beat(queues=[QUEUE], tasks=["known"])
    broker = publisher.for_background(app.connection_for_write())
    running = Relay(app, "default", broker)

    def send_due():
        while not running.step():
            pass
        return queue.qsize()

    yield send_due
    broker.close()


def park(count, task="removed", waited=30, requeues=1, marks=(), **options):
    since = now() - span(waited)
    marks = {"kept_at": since, "patient_since": since, "requeues": requeues, **dict(marks)}
    for _ in range(count):
        store("parked", task, queue=QUEUE, due_in=0, marks=marks, **options)


@pytest.fixture
def due_in():
    """How many rows were given a delay of about so many seconds, at any time in this test."""
    began = now()

    def count(seconds, within=1):
        earliest, latest = began + span(seconds - within), now() + span(seconds + within)
        return sum(earliest <= (at or 0) <= latest for at in column("due_at").values())

    return count


@pytest.fixture
def wait(monkeypatch):
    """Stops the throttle's clock so many seconds on."""
    clock = [0]

    def move(seconds):
        clock[0] = max(clock[0], time.monotonic()) + seconds
        monkeypatch.setattr(parked, "monotonic", lambda: clock[0])

    return move


def test_a_few_are_sent_and_the_rest_wait_for_the_end_of_their_patience(relay, due_in):
    park(25)
    park(25, "known")
    assert relay() == 25 + parked.SAMPLES
    assert due_in(270) == 15
    [said] = safeguards("show", next(iter(column("state"))), "--json").json
    assert "If none does, it fails at" in said["next"]
    assert "(in 4m" in said["next"]

    safeguards("replay", "--state", "parked")
    assert relay() == 50


def test_a_row_that_waits_is_looked_at_when_it_expires(relay, due_in):
    park(parked.SAMPLES + 1, message={"expires": time.time() + 100})
    relay()
    assert due_in(100) == 1


def test_those_that_are_to_fail_go_a_few_at_a_time(relay, due_in):
    park(parked.MAX_IN_FLIGHT + 5, waited=300, requeues=10)
    assert relay() == parked.MAX_IN_FLIGHT
    assert due_in(0, within=10) == 5


def test_while_no_place_frees_the_others_ask_for_one_ever_more_seldom(relay, wait):
    park(parked.MAX_IN_FLIGHT, waited=300, requeues=10)
    relay()
    wait(30)
    park(5, waited=300, requeues=10)
    assert relay() == parked.MAX_IN_FLIGHT
    assert min(column("due_at").values()) > now() + span(600)


@pytest.mark.parametrize(
    ("content_types", "misses", "sent"),
    [([JSON], 1, 25), ([JSON], MAX_BLIND_MISSES, parked.SAMPLES), (None, 1, parked.SAMPLES)],
)
def test_bodies_that_nobody_may_decode_are_a_backlog_too(relay, content_types, misses, sent):
    beat(queues=[QUEUE], tasks=["priced"], content_types=content_types)
    call = undecoded_call(JSON, ["a failure"])
    park(25, "priced", marks={"misses": misses, "call_signature": call})
    assert relay() == sent


@pytest.mark.parametrize(("fate", "sent"), [("taken", 15), ("unread", 10), ("parked", 0)])
def test_the_rest_follow_only_if_the_first_do_not_come_back(relay, queue, monkeypatch, fate, sent):
    park(25)
    relay()
    monkeypatch.setattr(parked, "RETURNS_WITHIN", 0)
    while fate != "unread" and queue.qsize():
        (message := queue.get()).ack()
        if fate == "parked":
            store("parked", task_id=message.headers["id"])
    assert relay() == sent


def test_they_follow_if_nothing_is_heard_of_the_first_for_a_minute(relay, wait):
    park(25)
    assert relay() == 10
    wait(parked.REMEMBER_FOR + 1)
    assert relay() == 10 + 15  # The first are still on the queue.


def test_those_in_line_at_a_slow_worker_do_not_count_as_taken(relay, queue, wait):
    park(25)
    relay()
    first = queue.get()
    first.ack()
    queue.clear()
    store("failed", task_id=first.headers["id"])
    wait(2 * parked.RETURNS_WITHIN)
    assert relay() == 0
    wait(2 * parked.RETURNS_WITHIN)
    assert relay() == 15


@pytest.mark.parametrize(
    ("position", "state", "sent"),
    [(-1, "parked", 15), (0, "parked", 0), (0, "succeeded", 15), (0, "running", 15)],
)
def test_on_a_busy_queue_they_follow_if_one_has_run_or_a_later_one_is_back(
    relay, queue, wait, position, state, sent
):
    park(25)
    samples = [queue.get(block=False) for _ in range(relay())]
    for message in samples:
        message.ack()
    queue.put("other work")
    store(state, task_id=samples[position].headers["id"], due_at=None)
    assert relay() == (1 if state == "parked" else 1 + sent)
    wait(2 * parked.RETURNS_WITHIN)
    assert relay() == 1 + sent


def test_routed_queues_are_read_from_settings_and_options_and_no_router_is_called():
    calls = []
    other = Celery(broker="memory://", set_as_current=False, fixups=[])
    other.conf.task_routes = [
        lambda *args, **kwargs: calls.append(args),
        {"mail.*": "mail", "export": {"queue": Queue("exports")}, "absent": "nowhere"},
    ]
    for name in ("mail.send", "export", "slow"):
        other.task(name=name, shared=False)(park)
    other.tasks["slow"].queue = "slow"
    found = set(routed_queues(other))
    assert {"celery", "exports", "mail", "slow"} <= found
    assert "nowhere" not in found
    assert calls == []
