"""Replay, discard, revoke and prune, with no worker."""

import io
import json
import os
import signal
from contextlib import contextmanager
from itertools import count

import pytest
from django.core.management import call_command
from django.db import connections

from celery_safeguards import lifecycle, revoke, signals
from celery_safeguards.db import revocations
from celery_safeguards.management.terminal import Terminal
from celery_safeguards.utils.timestamps import SECOND, to_datetime
from celery_safeguards.worker.chords import Chords
from tests.project.celery import app
from tests.support.operations import (
    DAY,
    column,
    fail_parked,
    listed,
    now,
    safeguards,
    store,
)

pytestmark = [pytest.mark.django_db(databases="__all__"), pytest.mark.usefixtures("tables")]


def cutoffs(*scopes):
    return revocations.cutoffs(connections["default"], "project", scopes)


def test_replay_makes_rows_due_with_fresh_patience_and_the_same_stamp():
    spent = {"kept_at": 5, "patient_since": 5, "requeues": 10, "unknown": {"later": 1}}
    unstamped = store("failed", marks=spent, attempts=3)
    stamped_by_row = store("failed", age=DAY)
    parked, held = store("parked", alias="other"), store("held", marks={"scopes": ["later"]})
    broken, other_task = store(envelope="{"), store(task="shop.ship")
    created = column("created_at")

    assert "Would replay 4 messages" in safeguards("replay", "--task", "shop.bill", "--dry-run").out
    assert len(listed("--state", "failed")) == 4
    ran = safeguards("replay", "--task", "shop.bill")
    assert "Replayed 4 messages" in ran.out
    assert "no live worker" in ran.err

    assert listed("--state", "failed") == [other_task]
    assert json.loads(column("marks")[unstamped]) == {"v": 1, "kept_at": 5, "later": 1}
    due = {
        row.message.task_id: row
        for row in lifecycle.lease_due(connections["default"], "project", [""], 1)
    }
    assert due.keys() == {unstamped, stamped_by_row, broken}
    assert (due[unstamped].attempts, due[unstamped].message.header.stamp) == (0, None)
    assert due[stamped_by_row].message.header.stamp == created[stamped_by_row]
    assert column("due_at", "other")[parked] <= now()
    assert "Held messages are replayed only" in safeguards("replay", "--scope", "later").out
    safeguards("replay", held)
    assert column("due_at")[held] <= now()


@pytest.mark.parametrize("verb", ["replay", "discard"])
def test_rows_that_are_not_ours_to_take_are_left_and_reported(verb):
    store("waiting", task_id="being sent", owner=7)
    store("waiting", task_id="abandoned", owner=7, due_in=-1)
    store("failed", task_id="newer", format=99)
    foreign = store(namespace="billing")
    before = column("due_at")

    ran = safeguards(verb, "--all", "--no-input", fails=True)
    assert "ed 1 message." in ran.out
    assert "Left 1 message alone: being sent" in ran.error
    assert "Left 1 message alone: written by a newer release" in ran.error
    assert "belongs to namespace 'billing'" in safeguards(verb, foreign, fails=True).error
    after = column("due_at")
    assert [name for name in before if before[name] != after.get(name)] == ["abandoned"]
    assert "ed 1 message." in safeguards(verb, foreign, "--namespace=billing", "--no-input").out


@pytest.mark.parametrize(
    ("answer", "error"), [("", "--no-input"), ("\n", "Cancelled"), ("no\n", "Cancelled")]
)
def test_discard_needs_a_yes(monkeypatch, answer, error):
    task_id = store()
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert "Would discard 1 message" in safeguards("discard", task_id, "--dry-run").out
    assert error in safeguards("discard", task_id, fails=True).error
    assert (listed(), app.AsyncResult(task_id).state) == ([task_id], "PENDING")


def test_discard_spares_what_was_stored_while_it_asked(monkeypatch):
    class SlowPerson:
        def readline(self):
            store(task_id="later")
            return "Y\n"

    asked_about = store()
    monkeypatch.setattr("sys.stdin", SlowPerson())
    assert "Discard 1 message?" in safeguards("discard", "--state", "failed").err
    assert (listed(), app.AsyncResult(asked_about).state) == (["later"], "REVOKED")


@contextmanager
def at_each_discard(function):
    def receiver(**_):
        function()

    signals.skipped.connect(receiver)
    try:
        yield
    finally:
        signals.skipped.disconnect(receiver)


def test_discard_spares_a_failed_row_that_was_replayed_meanwhile():
    store(age=5)
    second = store()
    with at_each_discard(lambda: safeguards("replay", second)):
        assert "Discarded 1 message" in safeguards("discard", "--state=failed", "--no-input").out
    assert (column("state"), column("owner")) == ({second: "waiting"}, {second: None})


def test_a_later_pass_of_discard_spares_what_has_failed_meanwhile():
    store()
    late = store("parked", age=DAY)
    with at_each_discard(fail_parked):
        safeguards("discard", "--state=failed", "--no-input")
    assert listed() == [late]


def test_discard_follows_a_parked_task_to_its_new_row():
    def requeue():
        statement = "UPDATE celery_safeguards_message SET id = id + 1 WHERE owner IS NULL"
        connections["default"].cursor().execute(statement)

    store("parked"), store("parked")
    with at_each_discard(requeue):
        safeguards("discard", "--all", "--no-input")
    assert listed() == []


@pytest.mark.parametrize(
    "command",
    [
        ["replay", "--state=failed"],
        ["discard", "--state=failed", "--no-input"],
        ["prune", "--older-than=1d"],
    ],
)
def test_what_fails_after_the_list_was_printed_is_left_alone(command):
    class Output(io.StringIO):
        def write(self, text):
            if "shop.bill" in text:
                fail_parked()
            return super().write(text)

    store(age=2 * DAY)
    late = store("parked", age=4 * DAY, marks={"scopes": ["its-scope"]})
    revoke("its-scope", created_before=to_datetime(now() - 3 * DAY * SECOND))
    call_command("safeguards", *command, stdout=Output(), stderr=io.StringIO())
    assert listed("--state=failed") == [late]
    assert cutoffs("its-scope")


def test_an_interrupted_discard_leaves_no_row_claimed():
    store(age=5)
    second = store()
    with at_each_discard(lambda: os.kill(os.getpid(), signal.SIGINT)):
        assert "Interrupted" in safeguards("discard", "--all", "--no-input", fails=True).error
    assert column("due_at") == {second: None}


def test_long_work_shows_progress_on_stderr(monkeypatch):
    monkeypatch.setattr("celery_safeguards.management.terminal.monotonic", count(step=9).__next__)
    store(), store()
    assert "Replaying: 2 of 2" in safeguards("replay", "--all").err
    assert "Replaying" not in safeguards("replay", "--all", "-v", "0").err
    ran = safeguards("discard", "--all", "--no-input")
    assert ran.err.splitlines() == ["Discarding: 1 of 2", "Discarding: 2 of 2"]


def test_discard_ends_pickled_and_unreadable_tasks_without_loading_them(pickled):
    broken = store("waiting", envelope="[]")
    ran = safeguards("discard", "--all", "--no-input")
    assert "2 messages had a pickled or unreadable body" in ran.err
    assert [app.AsyncResult(each).state for each in (pickled, broken)] == ["REVOKED"] * 2
    assert listed() == []


def test_revoke_takes_times_as_typed_and_only_moves_forward():
    assert "Would revoke scope 'a'" in safeguards("revoke", "a", "--dry-run").out
    assert cutoffs("a") == {}
    safeguards("revoke", "a", "b", "--before", "2020-01-01T01:00:00+01:00")
    assert to_datetime(cutoffs("b")["b"].instant).isoformat() == "2020-01-01T00:00:00+00:00"
    safeguards("revoke", "a", "--before", "1 hour ago")
    assert (now() - cutoffs("a")["a"].instant) / SECOND == pytest.approx(3600, abs=60)
    assert "keeps its later cutoff" in safeguards("revoke", "a", "--before", "2h ago").out
    assert not cutoffs("a")["a"].covers_unstamped
    assert "time of creation is not known" in safeguards("revoke", "a", "--everything").out
    assert cutoffs("a")["a"].covers_unstamped


def test_prune_says_what_it_deletes_and_keeps_what_is_needed():
    long_ago = to_datetime(now() - 40 * DAY * SECOND)
    revoke("old", "of-failed", "of-held", created_before=long_ago)
    revoke("recent")
    store("failed", age=50 * DAY, marks={"scopes": ["of-failed"]}, alias="other")
    store("held", age=50 * DAY, marks={"scopes": ["of-held"]}, alias="other")
    store("parked", age=35 * DAY, marks={"scopes": ["old"]})
    store("failed", age=DAY)
    store("failed", age=50 * DAY, namespace="billing")
    scopes, everything = ("old", "of-failed", "of-held", "recent"), listed("--all-namespaces")

    assert (
        "Would delete 1 cutoff."
        in safeguards("prune", "--older-than=30d", "--only=cutoffs", "--dry-run").out
    )
    dry = safeguards("prune", "--older-than", "30 days", "--dry-run").out
    assert (len(cutoffs(*scopes)), listed("--all-namespaces")) == (4, everything)
    out = safeguards("prune", "--older-than", "30 days").out
    assert dry.replace("Would delete", "Deleted").splitlines()[1:] == out.splitlines()[1:]
    for text in (
        "shop.bill",
        "Deleted 1 failed message",
        "Deleted 2 cutoffs",
        "will run",
        "Kept 1",
    ):
        assert text in out
    assert cutoffs(*scopes).keys() == {"of-held", "recent"}
    assert listed("--all-namespaces") == everything[1:]


def test_prune_keeps_the_cutoffs_that_may_stop_a_later_step_of_a_stored_workflow():
    revoke("before-it", created_before=to_datetime(now() - 60 * DAY * SECOND))
    revoke("of-its-tail", created_before=to_datetime(now() - 40 * DAY * SECOND))
    store("held", age=50 * DAY, marks={"routes": {"tail": {"queue": "celery"}}})

    assert "Kept 1" in safeguards("prune", "--older-than=30d").out
    assert cutoffs("before-it", "of-its-tail").keys() == {"of-its-tail"}


def test_adopt_deletes_no_message_that_was_stored_while_it_asked(monkeypatch):
    foreign, later = {"origin": "database:address::default"}, []
    store("waiting", age=DAY, **foreign)
    monkeypatch.setattr(Terminal, "confirm", lambda *_: later.append(store("waiting", **foreign)))

    assert "Deleted 1 message." in safeguards("adopt", "--delete").out
    assert list(column("state")) == later


def test_prune_leaves_what_has_only_just_failed_and_another_environments():
    recent = store("failed", age=45 * DAY, ended_at=now())
    foreign = store("failed", age=45 * DAY, origin="database:address::default")
    store("failed", age=45 * DAY)

    assert "Deleted 1 failed" in safeguards("prune", "--older-than=30d").out
    assert column("state").keys() == {recent, foreign}


def test_adopt_covers_ended_rows_which_raise_no_alarm():
    errored = store("errored", due_in=None, origin="database:address::default")

    assert "adopt" not in safeguards("status").out
    assert "`adopt`" in str(safeguards("replay", errored, fails=True).error)
    assert "0 messages and the records of 1 ended task" in safeguards("adopt").out
    assert "Replayed 1" in safeguards("replay", errored).out


def test_replay_takes_a_replaced_tasks_two_rows_for_one():
    task_id = store("succeeded", due_in=None, size=0)
    store("errored", task_id=task_id, due_in=None)

    assert "Replayed 1" in safeguards("replay", task_id, "--no-input").out


def test_a_failed_member_that_has_not_answered_keeps_its_chord_from_expiring():
    for group, in_doubt in (("waits", True), ("has failed", False)):
        store("failed", message={"headers": {"group": group}}, in_doubt=in_doubt)

    assert set(Chords(app, "default", lambda: True)._groups()) == {"waits"}
