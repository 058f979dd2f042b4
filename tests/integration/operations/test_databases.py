"""The queries on each kind of database, and with one that is missing."""

import random

import pytest

from celery_safeguards import metrics, revoke
from celery_safeguards.operations import history, search
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.storage import Storage
from tests.support.operations import column, listed, safeguards, store
from tests.support.ports import HOST, Port

SCOPES = [
    "a:1",
    "a:10",
    "A:1",
    'a:1","b',
    "b",
    "%",
    "_",
    "\\",
    '"',
    "é🙂",
    "[.*]($^",
    "x y\n",
    "é" * 500,
]


@pytest.mark.deployment(aliases=["other"])
@pytest.mark.parametrize("database", ["postgres", "psycopg2", "mysql", "sqlite"])
def test_filters_pages_and_changes_agree_with_a_plain_model(site, database):
    @site.run
    def _():
        chance = random.Random(1)
        rows = {}
        for _ in range(80):
            row = {
                "state": chance.choice(["failed", "parked", "waiting"]),
                "task": chance.choice(["bill", "Bill", "bíll"]),
                "alias": chance.choice(["default", "other"]),
                "created_at": chance.randint(1, 9),  # Ties, as in one transaction.
                "marks": {"scopes": chance.sample(SCOPES, 2), "inherited": {"b": 1}},
            }
            rows[store(**row)] = row
        for scope in SCOPES:
            expected = {name for name, row in rows.items() if scope in row["marks"]["scopes"]}
            assert set(listed("--scope", scope)) == expected, scope
        assert set(listed("--task", "Bill")) == {n for n, r in rows.items() if r["task"] == "Bill"}

        storage, paged = Storage(), []
        found = search.groups(storage, Selection())
        while page := search.first_keys(
            storage, Selection(), found, 7, paged[-1] if paged else None
        ):
            paged += page
        assert paged == search.all_keys(storage, Selection())
        assert len(paged) == 80

        for scope in ("a:1", "A:1", "é" * 500):
            count = sum(scope in row["marks"]["scopes"] for row in rows.values())
            for verb in ("pause", "revoke"):
                assert f"covers {count} task" in safeguards(verb, scope).out
            found = safeguards("status", "--scope", scope, "--json").json
            assert [each["action"] for each in found["history"]] == ["revoke", "pause"]
            assert found["paused_at"] and found["cutoff"]
            safeguards("resume", scope), safeguards("unrevoke", scope)
        for name in list(rows)[:5]:
            assert search.resolve_ids(storage, name[:9].upper()) == [name]
        assert len(metrics.Backlog().collect()) > 1

        assert "Nothing" not in safeguards("status", "--check", fails=True).out
        assert "args=" in safeguards("show", next(iter(rows)), "--arguments").out
        safeguards("replay", "--task", "bill")
        safeguards("discard", "--task", "Bill", "--no-input")
        revoke("Unused:1", created_before=0)
        assert "Deleted 1 cutoff" in safeguards("prune", "--older-than", "1d").out
        assert history.recent(storage)
        safeguards("prune", "--older-than=0", "--only=history")
        assert history.recent(storage) == []
        assert column("state") | column("state", "other") == {
            name: row["state"].replace("failed", "waiting")
            for name, row in rows.items()
            if row["task"] == "bill" or (row["task"] == "bíll" and row["state"] != "failed")
        }


def test_a_database_that_is_down_is_reported_and_a_second_alias_is_counted_once(site):
    site.run(lambda: store())
    main, closed = site.database.settings()["default"], Port()
    down = {**main, "HOST": HOST, "PORT": closed.number}
    producer = site.start_producer(
        settings={"DATABASES": {"default": main, "twin": main, "down": down}}
    )

    @producer.run
    def _():
        ran = safeguards("status", "--json", "--check", fails=True)
        assert ran.json["failed"] == 1
        assert "Database 'down' cannot be read" in ran.error
        assert "Database 'down' cannot be read" in safeguards("list").err
        assert "Nothing was deleted" in safeguards("prune", "--older-than=0", fails=True).error

    done = site.manage(
        "safeguards", "status", check=False, settings={"DATABASES": {"default": down}}
    )
    closed.release()
    assert done.returncode == 1
    assert done.stderr.startswith("CommandError: The database did not answer")


@pytest.mark.deployment(database="sqlite", migrated=False)
def test_before_migrate_it_says_what_to_run(site):
    done = site.manage("safeguards", "list", check=False)
    assert done.returncode == 1
    assert "Run `manage.py migrate celery_safeguards" in done.stderr
