import pytest
from django.db import connections

from celery_safeguards import revoke
from tests.support.operations import DAY, HOSTILE, beat, safeguards, store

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
    assert "No relay is alive" in safeguards("status", "--check", fails=True).error
    beat()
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
