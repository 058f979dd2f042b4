"""Pausing, revoking and counting a scope from the command line, and the record of who did."""

import json
import re
import shlex
from uuid import uuid4

import pytest
from django.db import connections
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_safeguards import metrics, pause, resume, revoke
from celery_safeguards.db.connections import Database
from celery_safeguards.db.revocations import Cutoff
from celery_safeguards.db.rows import State, stored_header
from celery_safeguards.message import Header
from celery_safeguards.models import HistoryEntry, ScopeEntry, StoredMessage
from celery_safeguards.operations import history, scopes
from celery_safeguards.operations.storage import Storage
from celery_safeguards.revocation import new_cutoffs
from celery_safeguards.utils.timestamps import END_OF_TIME, span
from tests.project import app
from tests.support.operations import DAY, beat, column, listed, now, safeguards, store, track

pytestmark = [pytest.mark.django_db(databases="__all__"), pytest.mark.usefixtures("tables")]

PERSIAN = "مشتری:می\u200cشود"


def status(scope):
    return safeguards("status", "--scope", scope, "--json").json


@pytest.mark.parametrize("verb", [["pause"], ["revoke"], ["revoke", "--forever"]])
def test_the_count_shows_a_mistyped_scope(verb):
    for state in ("queued", "held", "running", "succeeded"):
        track(state, "customer:43", age=5)
    track("queued", "customer:43", age=5, alias="other")
    track("queued", "customer:43", age=5, namespace="billing")

    dry = safeguards(*verb, "customer:43", "custmer:43", "--dry-run").out.splitlines()
    assert "covers 3 tasks" in dry[0] and "covers no task" in dry[1]
    found = status("customer:43")
    assert (found["paused_at"], found["cutoff"], found["history"]) == (None, None, [])
    assert "covers 3 tasks" in safeguards(*verb, "customer:43").out
    assert [each["action"] for each in status("customer:43")["history"]] == verb[:1]


HEADERS = st.fixed_dictionaries(
    {
        "created_at": st.integers(3, 6),
        "stamp": st.sampled_from([None, 1, 3, END_OF_TIME]),
        "kept_at": st.sampled_from([None, 3]),
        "inherited": st.sampled_from([None, {"a": 1}, {"b": 1}]),
    }
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(HEADERS, max_size=6), st.integers(1, 7), st.booleans())
def test_the_count_is_of_what_a_worker_would_skip(headers, instant, everything):
    StoredMessage.objects.using("default").delete()
    cutoff, expected = Cutoff(instant, everything), 0
    for fields in headers:
        marks = {"scopes": ["a"], **{k: v for k, v in fields.items() if k != "created_at"}}
        store("held", marks=marks, created_at=fields["created_at"])
        header = stored_header(Header(**marks).dump(), fields["created_at"])
        expected += cutoff.covers(header.stamp_for("a"))
    assert scopes.covered(Storage(), "a", instant, everything) == expected


def test_status_shows_pauses_and_forever_and_neither_is_a_problem_or_pruned():
    beat()
    track("paused", "a"), track("queued", "a"), track("errored", "a")
    safeguards("pause", "a", "b")
    assert "paused already" in safeguards("pause", "a").out
    assert "with 0 paused tasks" in safeguards("resume", "b").out
    assert "nothing to resume" in safeguards("resume", "b").out
    revoke(*(f"tenant:{n}" for n in range(9)), forever=True)
    revoke("recent")

    ran = safeguards("status", "--check")
    assert [line[0] for line in ran.lines if line[-1:] == ["ago"]] == ["a", "recent"]
    assert sum(line[-1:] == ["forever"] for line in ran.lines) == 5
    found = safeguards("status", "--json").json
    assert [found[key] for key in ("paused", "queued", "paused_scopes", "groups")] == [1, 1, 1, []]

    assert "Deleted 1 cutoff." in safeguards("prune", "--older-than", "0").out
    assert "stays revoked forever" in safeguards("revoke", "tenant:1").out
    assert status("tenant:1")["forever"] and status("a")["paused_at"]
    assert (status("a")["pending"], status("a")["errored"]) == (2, 1)
    assert "It has been paused since" in safeguards("status", "--scope", "a").out
    assert "check its spelling" in safeguards("status", "--scope", "A").out


def test_a_scopes_list_has_every_state_but_its_actions_leave_what_has_ended():
    ids = {state: track(state, "a", age=DAY - n) for n, state in enumerate(State.ALL)}
    track("failed", "a:1")
    assert listed("--scope", "a") == list(ids.values())
    assert listed("--scope", "a", "--all-namespaces", "--limit", "2") == list(ids.values())[:2]

    assert safeguards("list", "--ids", "--scope", "a").out.split() == list(ids.values())[:4]
    assert "Would replay 3 messages" in safeguards("replay", "--scope", "a", "--dry-run").out
    assert "Discarded 4 messages" in safeguards("discard", "--scope", "a", "--no-input").out
    assert all(column("state")[ids[state]] == state for state in State.ALL[4:])
    assert "name the state: errored, paused" in safeguards("replay", "--scope", "a").out


def test_a_period_matches_what_was_stored_started_or_ended_in_it():
    def hours_ago(hours):
        return now() - span(hours * 3600)

    ended = track("errored", "a", age=3 * DAY, ended_at=hours_ago(9))
    started = track("running", "a", age=2 * DAY, started_at=hours_ago(9))
    stored = track("queued", "a", age=9 * 3600)
    earlier = track("errored", "a", age=DAY, started_at=hours_ago(20), ended_at=hours_ago(20))
    track("queued", "a")
    last_night = ("--since", "12h ago", "--until", "6h ago")

    assert listed("--scope", "a", *last_night) == listed(*last_night) == [ended, started, stored]
    safeguards("replay", "--state", "errored", "--task", "shop.bill", *last_night)
    assert [column("state")[each] for each in (ended, earlier)] == ["waiting", "errored"]
    assert "later than" in safeguards("list", "--since=now", "--until=1h ago", fails=True).error


def test_rows_that_release_0_1_wrote_are_in_their_scope_too():
    old = store(marks={"scopes": ["a"]}, age=5)
    ScopeEntry.objects.using("default").delete()
    new = track("queued", "a")
    assert listed("--scope", "a") == [old, new]
    assert status("a")["failed"] == status("a")["queued"] == 1


def test_unrevoke_names_the_replay_of_what_the_scope_skipped_and_of_nothing_else():
    assert f"'{PERSIAN}'" in safeguards("revoke", PERSIAN, "--forever").out
    skipped = track("revoked", PERSIAN, age=0, reason=f"scope {PERSIAN!r} was revoked forever")
    for reason in ("it was discarded", "the campaign is gone", "scope 'b' was revoked forever"):
        track("revoked", PERSIAN, "b", reason=reason)
    assert "Would unrevoke" in safeguards("unrevoke", PERSIAN, "--dry-run").out
    assert status(PERSIAN)["forever"]

    said = safeguards("unrevoke", PERSIAN).out
    assert "It has skipped 1 task" in said and status(PERSIAN)["cutoff"] is None
    safeguards(*shlex.split(re.search(r"`manage.py safeguards (.*)`", said)[1]))
    assert listed("--state", "waiting") == [skipped]
    assert "nothing to undo" in safeguards("unrevoke", PERSIAN).out


@pytest.mark.parametrize("typed", ["1530", "0930", "15:30", "2020-01-01", "10m", "-5", "x ago"])
@pytest.mark.parametrize("field", [["revoke", "a", "--dry-run", "--before"], ["list", "--since"]])
def test_a_wrong_time_gets_examples_that_work_in_its_field(field, typed):
    *words, option = field
    error = safeguards(*words, f"{option}={typed}", fails=True).error
    for example in re.search(r"like '(.*)' or (\S+Z)", error).groups():
        safeguards(*field, example)
    safeguards(*field, "2025-01-31 09:30:00 UTC (3d ago)")  # As `show` prints it.


def test_who_did_what_is_recorded_and_pruned(monkeypatch):
    monkeypatch.setenv("SUDO_USER", "grace")
    replayed, discarded, busy = store(alias="other"), store(), store("waiting", owner=7)
    ada = Storage(actor="ada")
    scopes.pause_scopes(ada, ["a", "a"]), scopes.resume_scopes(ada, ["a"])
    safeguards("revoke", "a", "--forever"), safeguards("unrevoke", "a")
    safeguards("replay", replayed, busy, fails=True)
    safeguards("discard", discarded, "--no-input")

    assert [(each.action, each.subject, each.actor) for each in history.recent(ada)] == [
        ("discard", discarded, "grace (shell)"),
        ("replay", replayed, "grace (shell)"),
        ("unrevoke", "a", "grace (shell)"),
        ("revoke", "a", "grace (shell)"),
        ("resume", "a", "ada"),
        ("pause", "a", "ada"),
    ]
    assert "Replayed by grace (shell) at 2" in safeguards("show", replayed).out
    assert "Discarded by grace (shell) at 2" in safeguards("show", discarded, fails=True).error
    assert "Revoked forever by grace" in safeguards("status", "--scope", "a").out

    HistoryEntry.objects.using("default").filter(actor="ada").update(made_at=1)
    assert "records" not in safeguards("prune", "--older-than=1d").out
    assert "Deleted 2 records" in safeguards("prune", "--older-than=1d", "--only=history").out
    assert len(history.recent(ada)) == 4


def test_a_bulk_replay_makes_no_query_for_each_message(django_assert_max_num_queries):
    for _ in range(150):
        track("errored", "a")
    with django_assert_max_num_queries(40, connection=connections["default"]):
        assert "Replayed 150" in safeguards("replay", "--state", "errored").out
    assert HistoryEntry.objects.using("default").count() == 150


def test_the_gauges_of_tracked_tasks_leave_the_backlog_as_it_was():
    def ended(state, ago, waited=0, **columns):
        at = now() - span(ago)
        times = {"queued_at": at - span(waited), "started_at": at, "ended_at": at, "aged_from": at}
        track(state, **times | columns)

    pause("a", "b"), resume("b")
    track("paused", "a"), track("running")
    track("queued", aged_from=now() - span(90))
    track("queued", aged_from=now() - span(500), worker=7)  # A worker holds it for its ETA.
    ended("succeeded", 10, 1), ended("succeeded", 10, 60)
    ended("succeeded", 10, 4, aged_from=now() + span(6 * DAY - 10))  # As with `once=True`.
    ended("succeeded", DAY, 999), ended("errored", 10), ended("errored", DAY)
    ended("errored", DAY, aged_from=now() + span(DAY))  # As with `once=True`.

    gauges = {
        family.name.removeprefix(metrics.PREFIX): {
            tuple(each.labels.values()): each.value for each in family.samples if each.value
        }
        for family in metrics.Backlog().collect()
    }
    assert gauges["backlog"] == gauges["oldest_age_seconds"] == {}
    by_state = {labels[0]: count for labels, count in gauges["active"].items()}
    assert by_state == {"paused": 1, "queued": 2, "running": 1}
    assert gauges["paused_scopes"] == {(): 1}
    assert 90 <= gauges["oldest_queued_seconds"]["celery",] < 400
    assert gauges["median_queued_seconds"] == {("celery",): 4}
    assert gauges["recently_errored"] == {("shop.bill", "celery"): 1}


def test_a_discarded_task_does_not_come_back_with_those_that_were_revoked():
    discarded, skipped = track("held", "a"), track("revoked", "a")
    StoredMessage.objects.using("default").filter(task_id=discarded).update(
        marks=json.dumps({"v": 1, "token": column("id")[discarded]})
    )
    safeguards("discard", discarded, "--no-input")

    foreseen = safeguards("replay", "--state=revoked", "--dry-run").err
    safeguards("replay", "--state=revoked", fails=True)

    assert "Will leave 1 message alone: its arguments were not kept" in foreseen
    assert column("state") == {discarded: "revoked", skipped: "waiting"}


def test_unrevoke_tells_the_last_revocations_tasks_from_those_of_earlier_ones():
    reason = "scope 'a' was revoked forever"
    track("revoked", "a", age=DAY, reason=reason)
    safeguards("revoke", "a")
    mistaken = track("revoked", "a", age=0, reason=reason)
    safeguards("revoke", "a", "--before", "1h ago")

    said = safeguards("unrevoke", "a").out

    assert "has skipped 1 task, and earlier ones 1" in said
    safeguards(*said.split("`")[1].split()[2:])
    assert [task_id for task_id, state in column("state").items() if state == "waiting"] == [
        mistaken
    ]


def test_each_new_cutoff_is_noticed_once_whatever_its_time(monkeypatch):
    monkeypatch.setattr(new_cutoffs, "READ_EVERY", 0)
    cutoffs, seen = new_cutoffs.NewCutoffs(Database(), "project"), []
    safeguards("revoke", "custmer:43", "--forever")
    cutoffs.for_each_batch(seen.extend)

    safeguards("unrevoke", "custmer:43")
    safeguards("revoke", "customer:43", "--forever")
    safeguards("revoke", "backdated", "--before", "2h ago")
    for _ in range(2):
        cutoffs.for_each_batch(seen.extend)

    assert sorted(seen) == ["backdated", "custmer:43", "customer:43"]


def test_the_result_backend_is_asked_about_an_id_in_capitals():
    app.backend.mark_as_done(task_id := str(uuid4()), None)
    assert "says SUCCESS" in str(safeguards("show", task_id.upper(), fails=True).error)
