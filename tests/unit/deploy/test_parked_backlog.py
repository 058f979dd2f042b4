"""Which parked rows a relay sends, and when it looks at the others again."""

import time
from collections import Counter

import pytest
from celery import Celery
from kombu import Queue

from celery_safeguards.relay import parked, publisher
from celery_safeguards.relay.loop import Relay
from celery_safeguards.relay.unread import routed_queues
from celery_safeguards.utils.timestamps import SECOND, span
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


def park(count, task="removed", waited=30, requeues=1, **options):
    since = now() - span(waited)
    marks = {"kept_at": since, "patient_since": since, "requeues": requeues}
    for _ in range(count):
        store("parked", task, queue=QUEUE, due_in=0, marks=marks, **options)


def due_in():
    """How many rows are due in so many tens of seconds."""
    return Counter(round((at - now()) / SECOND, -1) for at in column("due_at").values())


def test_a_few_are_sent_and_the_rest_wait_for_the_end_of_their_patience(relay):
    park(25)
    park(25, "known")
    assert relay() == 25 + parked.SAMPLES
    assert due_in() == {270: 15}
    [said] = safeguards("show", next(iter(column("state"))), "--json").json
    assert "If none does, it fails at" in said["next"]
    assert "(in 4m" in said["next"]

    safeguards("replay", "--state", "parked")
    assert relay() == 50


def test_a_row_that_waits_is_looked_at_when_it_expires(relay):
    park(parked.SAMPLES + 1, message={"expires": time.time() + 100})
    relay()
    assert due_in() == {100: 1}


def test_those_that_are_to_fail_go_a_few_at_a_time(relay):
    park(parked.MAX_IN_FLIGHT + 5, waited=300, requeues=10)
    assert relay() == parked.MAX_IN_FLIGHT
    assert due_in() == {0: 5}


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


def test_those_in_line_at_a_slow_worker_do_not_count_as_taken(relay, queue, monkeypatch):
    park(25)
    relay()
    first = queue.get()
    first.ack()
    queue.clear()
    store("failed", task_id=first.headers["id"])
    later = time.monotonic() + 2 * parked.RETURNS_WITHIN
    monkeypatch.setattr(parked, "monotonic", lambda: later)
    assert relay() == 0
    later += 2 * parked.RETURNS_WITHIN
    assert relay() == 15


def test_routed_queues_are_read_from_settings_and_options_and_no_router_is_called():
    calls = []
    other = Celery(broker="memory://", set_as_current=False, fixups=[])
    other.conf.task_routes = [
        lambda *args, **kwargs: calls.append(args),
        {"mail.*": "mail", "export": {"queue": Queue("exports")}, "absent": "nowhere"},
    ]
    for name in ("mail.send", "export", "slow"):
        other.task(name=name, shared=False)(due_in)
    other.tasks["slow"].queue = "slow"
    found = set(routed_queues(other))
    assert {"celery", "exports", "mail", "slow"} <= found
    assert "nowhere" not in found
    assert calls == []
