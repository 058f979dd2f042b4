"""What `show` and `replay` say of tracked tasks, and how an id is found."""

import pytest

from celery_safeguards import pause, revoke
from celery_safeguards.utils.timestamps import span
from tests.support.operations import beat, column, now, safeguards, store, track

pytestmark = [pytest.mark.django_db(databases="__all__"), pytest.mark.usefixtures("tables")]

ID = "5f0c2a4e-8d1b-4c39-9a57-3e6b1d2c7f80"


def shown(task_id, *options):
    [found] = safeguards("show", task_id, "--json", *options).json
    return found


def test_the_story_goes_from_the_call_to_the_end_and_hides_the_errors_text():
    def ago(minutes):
        return now() - span(60 * minutes + 30)

    first = {"created_at": ago(50), "called_ago": span(60), "parent_id": "the-parent"}
    track("passed", task_id=ID, started_at=ago(40), hostname="w1", reason="it was retried", **first)
    times = {"paused_at": ago(30), "queued_at": ago(20), "started_at": ago(10), "ended_at": ago(5)}
    ending = {"hostname": "w2", "reason": "it raised KeyError", "error": "a secret"}
    track("errored", task_id=ID, marks={"follows": 1}, **times, **ending)

    story = shown(ID)["story"]
    steps = {"Called": 51, "Committed": 50, "Last try": 40, "Paused": 30, "Queued": 20}
    steps |= {"Started": 10, "Ended": 5}
    assert [name for name in story if name in steps] == list(steps)
    assert all(f"({minutes}m" in story[name] for name, minutes in steps.items())
    assert [story[name] for name in ("Parent", "Worker", "Tries")] == ["the-parent", "w2", "2"]
    assert "in the queue" in story["Started"]
    for command in (["show", ID], ["show", ID, "--json"], ["list", "--state=errored", "--json"]):
        out = safeguards(*command).out
        assert "KeyError" in out and "secret" not in out
    assert shown(ID, "--arguments")["error"] == "a secret"


@pytest.mark.parametrize(
    ("state", "scopes", "columns", "then"),
    [
        ("paused", ["resumed", "paused"], {}, "until scope 'paused' is resumed"),
        ("paused", ["resumed"], {}, "have been resumed"),
        ("paused", ["paused", "gone"], {}, "skipped, not run: scope 'gone' was revoked forever"),
        ("held", ["paused"], {}, "That was paused by"),
        ("queued", ["gone"], {}, "Scope 'gone' was revoked by"),
        ("queued", [], {"is_revoked": True}, "skipped, not run: its id was revoked"),
        ("waiting", [], {"is_revoked": True}, "skipped, not run: its id was revoked"),
        ("running", ["gone"], {"is_revoked": True}, "will not be retried"),
        ("revoked", ["gone"], {}, "`manage.py safeguards unrevoke gone`"),
        ("errored", [], {"reason": "it raised KeyError"}, "Fix what made it raise"),
        ("failed", [], {}, "list its name in RENAMED"),
        ("succeeded", [], {"size": 0}, "cannot be replayed"),
    ],
)
def test_what_comes_next_is_true(state, scopes, columns, then):
    beat(tasks=["shop.bill"])
    safeguards("pause", "paused", "resumed"), safeguards("resume", "resumed")
    safeguards("revoke", "gone", "--forever")
    found = shown(track(state, *scopes, **columns))
    assert then in found["next"]
    assert "can run it" not in found["next"] or scopes == ["resumed"]
    assert "does not know" not in found["why"]


def test_nobody_is_blamed_for_what_code_did():
    safeguards("pause", "a"), safeguards("resume", "a"), safeguards("revoke", "b")
    ids = track("paused", "a"), track("queued", "b")
    pause("a"), revoke("b", forever=True)
    assert not any(" by " in shown(task_id)["next"] for task_id in ids)


@pytest.mark.parametrize("dry_run", [["--dry-run"], []])
def test_replay_warns_of_each_task_that_will_not_simply_run(dry_run):
    beat(tasks=["shop.bill"])
    track("errored", "gone", age=5), track("errored", "gone", age=5), track("errored", "paused")
    revoke("gone"), pause("paused")
    track("errored", "gone", age=-5)  # After the cutoff.
    track("errored", task="shop.removed"), track("errored", queue="typo")
    track("errored", message={"expires": 5.0}), track("errored", is_revoked=True)

    warnings = safeguards("replay", "--state", "errored", *dry_run).err.splitlines()
    expected = [
        "2 messages will be skipped, and not run: scope 'gone' is revoked",
        "1 message will wait until scope 'paused' is resumed",
        "1 message will be parked, and then fail",
        "1 message will wait: no live worker is known to read queue 'typo'",
        "1 message will be skipped, and not run: the expiry has passed",
        "1 message may be skipped: Celery's own revoke",
    ]
    assert len(warnings) == len(expected)
    assert all(any(each.startswith(text) for each in warnings) for text in expected)


def test_an_id_is_found_in_any_case_and_by_its_beginning():
    track("errored", task_id=ID, alias="other")
    for typed in (ID.upper(), ID[:8], ID[:10].upper(), f"shop.bill[{ID[:8]}]"):
        assert shown(typed)["id"] == ID
    assert "No stored message" in safeguards("show", ID[:7], fails=True).error

    twin = track("errored", task_id=f"{ID[:-1]}1")
    error = safeguards("replay", ID[:8], fails=True).error
    assert ID in error and twin in error
    safeguards("replay", twin.upper())
    assert (column("state"), column("state", "other")) == ({twin: "waiting"}, {ID: "errored"})


def test_an_action_does_not_take_one_id_of_the_users_own_for_another():
    store(task_id="order-1234")
    error = safeguards("discard", "order-123", "--no-input", fails=True).error
    assert "Did you mean 'order-1234'?" in error
    store(task_id="order-123")
    safeguards("discard", "order-123", "--no-input")
    assert list(column("state")) == ["order-1234"]


def test_an_id_with_no_row_gets_what_is_known():
    error = safeguards("show", ID, fails=True).error
    assert all(text in error for text in ("has nothing on it", "rolled back", "over 1d ago"))
    track("passed", task_id=ID, hostname="w1", started_at=now(), reason="it was retried")
    error = safeguards("show", ID, fails=True).error
    assert "on w1: it was retried" in error and "rolled back" not in error
