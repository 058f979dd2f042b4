import json

import pytest
from django.db import connections

from celery_safeguards import metrics, revoke
from celery_safeguards.db import observations
from celery_safeguards.models import Observation
from celery_safeguards.operations import consumers
from celery_safeguards.utils.timestamps import span
from tests.project.celery import app
from tests.support.operations import DAY, HOSTILE, beat, now, safeguards, store

pytestmark = [pytest.mark.django_db(databases="__all__"), pytest.mark.usefixtures("tables")]


def problems(*arguments):
    return [each["kind"] for each in safeguards("status", "--json", *arguments).json["problems"]]


def test_it_counts_by_state_task_and_queue_in_every_database():
    beat()
    revoke("campaign:7")
    store("failed", age=2 * DAY)
    store("failed", age=5)
    store("parked", "shop.ship", queue="slow", age=7200)
    store("waiting", alias="other")
    store("parked", namespace="billing")

    found = safeguards("status", "--json").json
    assert [found[state] for state in ("waiting", "held", "parked", "failed")] == [1, 0, 1, 2]
    assert found["groups"][0]["oldest_age"] == pytest.approx(2 * DAY, abs=60)
    assert found["other_namespaces"] == {"billing": 1}
    assert [relay["hostname"] for relay in found["relays"]] == ["worker@host"]
    assert [each["scope"] for each in found["revocations"]] == ["campaign:7"]
    assert safeguards("status", "--json", "--all-namespaces").json["parked"] == 2

    ran = safeguards("status")
    assert ["failed", "2", "2d", "default", "celery", "shop.bill"] in ran.lines
    assert ["parked", "1", "2h", "default", "slow", "shop.ship"] in ran.lines
    assert all(text in ran.out for text in ("worker@host", "campaign:7", "'billing' has 1 message"))


def test_check_fails_for_what_needs_a_person_and_for_nothing_else():
    assert "nothing sends stored messages" in safeguards("status", "--check", fails=True).error
    beat(tasks=["shop.bill"])
    store("parked", age=DAY)
    store("held", age=DAY)
    store("waiting", due_in=-5)
    store("failed", namespace="billing")
    assert "Nothing needs a person" in safeguards("status", "--check").out

    store("waiting", due_in=-600, namespace="billing")
    assert problems() == ["orphaned"]
    beat(namespace="billing")
    assert problems() == []
    store("held", due_in=-600, alias="other")
    assert "in database 'other' should have been sent up to 10m" in safeguards("status").out
    store("failed")
    assert problems() == ["failed", "overdue"]
    assert safeguards("status", "--check", "--json", fails=True).json["overdue"] == 1


def test_a_relay_that_has_stopped_beating_is_not_alive():
    beat()
    connections["default"].cursor().execute("UPDATE celery_safeguards_heartbeat SET seen_at = 1")
    assert problems() == ["no_relay"]


@pytest.fixture
def answering(monkeypatch):
    """The queues of the workers that have no heartbeat, and answer the remote control."""
    queues = {}
    monkeypatch.setattr(consumers.census, "can_ask", lambda app: True)
    monkeypatch.setattr(consumers.census, "consumers", lambda app: queues)
    return queues


@pytest.fixture
def exports():
    """A queue with a message."""
    with app.connection_for_write() as connection, connection.SimpleQueue("exports") as queue:
        queue.put({})
        yield queue
        queue.clear()


def test_a_dedicated_relay_is_no_worker(answering):
    beat("relay@host", queues=[])
    assert problems() == ["no_worker"]
    answering["celery"] = 1
    assert problems() == []


def test_a_queue_that_nobody_reads_is_named_after_a_minute(answering, exports, admin_client):
    beat()
    store("queued", queue="celery", due_at=None, aged_from=now() - span(DAY))
    store("queued", queue="exports", due_at=None, aged_from=now() - span(50))
    assert problems() == []

    store("queued", queue="exports", alias="other", due_at=None, aged_from=now() - span(125))
    said = "where tasks have waited for 2m"
    assert f"queue 'exports', {said}" in safeguards("status", "--check", fails=True).error
    assert said in admin_client.get("/admin/celery_safeguards/overview/").text
    [gauge] = [each for each in metrics.Backlog().collect() if "unread" in each.name]
    assert [(each.labels, each.value // 60) for each in gauge.samples] == [
        ({"queue": "exports"}, 2)
    ]

    answering["exports"] = 1
    assert problems() == []
    answering.clear()
    exports.clear()
    assert problems() == []


def test_so_is_one_whose_tasks_have_no_rows(answering, exports):
    def note():
        observations.note_unread(connections["default"], "project", "exports")

    table = Observation.objects.using("default")
    beat(routed_queues=["celery", "exports"])
    note()
    assert problems() == []
    table.update(at=now() - span(61))
    note()
    assert list(safeguards("status", "--json").json["unread_queues"]) == ["exports"]

    table.update(amount=now() - span(30))  # It was read, or empty, in between.
    note()
    assert problems() == []


@pytest.mark.parametrize("marks", [None, {"call_signature": '[1,"legacy"]'}])
def test_a_held_task_that_no_longer_fits_is_reported_before_it_is_due(marks):
    beat(tasks={"shop.bill": [["order", 1, False]]})
    fitting = store("held", args=[1], due_in=3 * DAY)
    assert problems() == []

    body = json.dumps([[1], {"legacy": "a secret"}, {}])
    misfit = store("held", due_in=3 * DAY, message={"body": body}, marks=marks)
    error = safeguards("status", "--check", fails=True).error
    assert "1 held message of task 'shop.bill': its arguments do not fit" in error
    said = [safeguards("show", each, "--json").json[0]["next"] for each in (fitting, misfit)]
    assert "1 live worker can run it" in said[0]
    assert "No live worker on queue celery can run it: its arguments do not fit" in said[1]

    beat("another@host", tasks={"shop.bill": [["order", 1, False], ["legacy", 1, True]]})
    assert problems() == []


def test_no_command_lets_a_name_steer_the_terminal():
    beat(HOSTILE, queues=[HOSTILE])
    revoke(HOSTILE)
    task_id = store(
        task=HOSTILE, queue=HOSTILE, reason=HOSTILE, args=[HOSTILE], marks={"scopes": [HOSTILE]}
    )
    for command in (
        ["status"],
        ["status", "--json"],
        ["list", "--task", HOSTILE],
        ["show", task_id, "--arguments"],
        ["discard", "--all", "--dry-run"],
        ["revoke", HOSTILE],
        ["prune", "--older-than", "0"],
    ):
        out = safeguards(*command).out
        assert "[2J" in out
        assert out.replace("\n", "").isprintable()
    assert safeguards("show", HOSTILE, fails=True).error.isprintable()
