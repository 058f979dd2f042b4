import time

import pytest

from celery_safeguards import revoke
from celery_safeguards.tasks import revoke_scope
from tests.project.celery import app
from tests.support.operations import DAY, beat, listed, now, safeguards, store

pytestmark = [pytest.mark.django_db(databases="__all__"), pytest.mark.usefixtures("tables")]


def test_each_filter_narrows_the_list():
    old = store("failed", "a", age=DAY, marks={"scopes": ["x:1"]})
    slow = store("parked", "b", queue="slow", age=3600, alias="other")
    new = store("held", "b", marks={"scopes": ["x:10"]})
    foreign = store(namespace="billing")
    assert listed() == [old, slow, new]
    assert listed("--state", "Failed,held") == listed("--queue", "celery") == [old, new]
    assert listed("--task", "b") == listed("--newer-than", "2h") == [slow, new]
    assert listed("--scope", "x:1") == listed("--older-than", "2h") == [old]
    assert listed("--task", "b", "--queue", "slow") == [slow]
    assert listed("--namespace", "billing") == [foreign]
    assert listed("--all-namespaces", "--limit", "0") == [old, slow, new, foreign]

    ran = safeguards("list", "--limit", "1")
    assert ran.lines[1][:4] == [old, "failed", "1d", "never"]
    assert len(ran.lines) == 2
    assert "oldest 1 of 3" in ran.err
    assert [each["scopes"] for each in safeguards("list", "--json").json] == [
        ["x:1"],
        None,
        ["x:10"],
    ]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["list", "--task", "shop.bil"], "No task is named 'shop.bil'. Did you mean 'shop.bill'?"),
        (["replay", "--task", "bill"], "Did you mean 'shop.bill'?"),
        (["discard", "--task", "shop.bill", "--task", "nope"], "No task is named 'nope'"),
        (["list", "--queue", "celry"], "Did you mean 'celery'?"),
        (["status", "--namespace", "projet"], "Did you mean 'project'?"),
        (["list", "--state", "faild"], "Did you mean 'failed'?"),
        (["discard", "--task", ""], "must not be empty"),
        (["discard", "--state", ","], "must not be empty"),
        (["discard"], "Give task ids, a filter"),
        (["prune", "--older-than", "30"], "not a number with a unit"),
        (["list", "--limit=-1"], "not a whole number"),
        (["status", "--timeout", "5"], "needs --wait"),
        (["show", "nope"], "No stored message has the id 'nope'"),
        (["replay", "known", "nope"], "No stored message has the id 'nope'"),
        (["revoke", " "], "must not be empty"),
        (["revoke", "x", "--before", "2020-01-01 10:00"], "no time zone"),
        (["revoke", "x", "--before", "2999-01-01T10:00Z"], "ahead of"),
        (["revoke", "x", "--before", "yesterday"], "ISO 8601"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(arguments, expected):
    store(task_id="known")
    assert expected in safeguards(*arguments, fails=True).error
    assert listed("--state", "failed") == ["known"]
    assert safeguards("status", "--json").json["revocations"] == []


def test_a_known_name_with_no_rows_is_no_error():
    ran = safeguards("list", "--task", revoke_scope.name)
    assert (ran.out, ran.err) == ("", "No message matches.\n")
    assert safeguards("list", "--json").json == []


@pytest.mark.parametrize(
    ("row", "why", "then"),
    [
        ({"state": "failed"}, "given up on", "Nothing happens until someone replays"),
        ({"state": "parked"}, "name is not registered", "No live worker on queue celery can run"),
        ({"state": "parked", "task": "known"}, "could not run it", "1 live worker can run it"),
        ({"state": "held", "due_in": 7230}, "HOLD_AFTER", "sends it to queue celery in 2h"),
        ({"state": "waiting", "owner": 5}, "broker does not have it", "being sent now"),
        ({"state": "waiting", "owner": 5, "due_in": -600}, "committed", "has been due for 10m"),
        ({"state": "waiting", "queue": "typo"}, "committed", "known to consume queue typo"),
        ({"state": "held", "namespace": "billing"}, "HOLD_AFTER", "no worker is alive"),
        ({"state": "held", "message": {"expires": 5}}, "HOLD_AFTER", "It has expired"),
        ({"state": "held", "age": 9, "marks": {"scopes": ["gone"]}}, "HOLD", "will be skipped"),
        ({"state": "held", "message": {"eta": 1e300, "expires": 1e300}}, "HOLD", "sends it"),
        ({"state": "held", "message": {"eta": "x"}}, "HOLD", "cannot be read"),
        ({"state": "failed", "envelope": "{"}, "given up on", "cannot be read"),
        ({"state": "future", "format": 99}, "does not know", "A newer release"),
    ],
)
def test_show_says_why_and_what_next(row, why, then):
    beat(tasks=["known"])
    revoke("gone")
    task_id = store(**row)
    [shown] = safeguards("show", f"shop.bill[{task_id}]", "--json", "--arguments").json
    assert why in shown["why"]
    assert then in shown["next"]
    assert shown["why"] in safeguards("show", task_id).out
    is_listed = task_id in safeguards("list", "--all-namespaces").out
    assert is_listed == (row.get("state") != "future")


def test_show_finds_an_ended_task_in_the_result_backend():
    app.backend.mark_as_done("ended", 1)
    assert "Its result says SUCCESS" in safeguards("show", "ended", fails=True).error


def test_arguments_are_shown_on_request_and_cut_short(pickled):
    plain = store(args=["secret", "x" * 50_000], message={"eta": time.time()}, created_at=now())
    hidden = store(
        args=["secret"], message={"headers": {"argsrepr": "***" * 999, "kwargsrepr": "{}"}}
    )
    large = store(args=["x" * 2**21])
    assert "secret" not in safeguards("show", plain).out + safeguards("list", "--json").out

    def arguments(task_id):
        return safeguards("show", task_id, "--arguments", "--json").json[0]["arguments"]

    assert "secret" in arguments(plain)
    assert "secret" not in arguments(hidden)
    assert len(arguments(plain)) < len(arguments(hidden)) == 1000
    assert "too large" in arguments(large)
    assert "not shown" in arguments(pickled)
