"""A row belongs to one database and one broker. No test here sets anything to say which."""

import json

import pytest
from django.db import transaction

from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    TABLE,
    end_leases,
    on_database_of,
    queued,
    relay_until_idle,
    restore,
    rows,
)
from tests.project import probes
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])
either_broker = pytest.mark.parametrize("broker", ["redis", "rabbitmq"])


def crash(site, **changes):
    """A new process commits a task, and dies before it has published anything."""

    def commit():
        with transaction.atomic():
            transaction.on_commit(probes.die)
            tasks.job.apply_async(["committed"], task_id="committed")

    with pytest.raises(ProducerDied):
        site.start_producer(**changes).run(commit)
    end_leases(site)


def relayed(site, **changes):
    site.start_producer(**changes).run(relay_until_idle)
    return queued(site)


def past_the_proxy(site):
    return {"celery": site.broker.settings(direct=True)}


def problems(site, **changes):
    status = json.loads(site.manage("safeguards", "status", "--json", **changes).stdout)
    return {problem["kind"]: problem["text"] for problem in status["problems"]}


def behind_one_url(first, second):
    """Returns the settings with which processes of `second` reach its broker at `first`'s URL."""
    first.broker.proxy.target_port = second.broker.server.port
    return {"celery": first.broker.settings()}


@either_broker
@pytest.mark.deployment(proxied=["broker"])
def test_one_broker_under_two_spellings(site, broker):
    crash(site)
    assert relayed(site, **past_the_proxy(site)) == ["committed"]


def test_a_new_password_and_a_redis_that_came_back_empty(site):
    crash(site)
    redis = site.broker.server.client()
    redis.flushall()
    redis.execute_command("ACL", "SETUSER", "new", "on", ">secret", "~*", "&*", "+@all")
    url = site.broker.settings()["broker_url"].replace("//", "//new:secret@")
    assert relayed(site, celery={"broker_url": url}) == ["committed"]


@either_broker
def test_a_database_that_moved_and_kept_its_broker(deploy, broker):
    old, new = deploy(), deploy()
    crash(old)
    restore(old, new)
    assert relayed(old, **on_database_of(new)) == ["committed"]


@pytest.mark.parametrize("database", ["postgres", "mysql", "sqlite"])
@pytest.mark.deployment(proxied=["broker"])
def test_a_dump_on_staging_is_left_even_at_the_same_url(deploy, database):
    production, staging = deploy(), deploy()
    crash(production)
    restore(production, staging)
    assert relayed(staging) == []
    same_url = behind_one_url(production, staging)
    assert relayed(staging, **same_url) == []
    assert "1 message for another broker" in problems(staging, **same_url)["stranded"]

    for verb in ("replay", "discard"):
        done = staging.manage("safeguards", verb, "--all", "--no-input", check=False, **same_url)
        assert "Left 1 message alone" in done.stderr
    staging.manage("safeguards", "adopt", "--delete", "--no-input", **same_url)
    assert (rows(staging), staging.client.state("committed")) == ([], "PENDING")


@either_broker
def test_two_environments_on_one_database(deploy, broker):
    ours, theirs = deploy(), deploy()
    crash(ours)
    theirs.start_worker(pool="solo", **on_database_of(ours))
    assert relayed(theirs, **on_database_of(ours)) == []
    assert (rows(ours), theirs.ledger.count("ran")) == (["waiting"], 0)
    assert set(problems(ours)) == {"overdue", "no_relay"}
    assert relayed(ours) == ["committed"]


@pytest.mark.deployment(proxied=["broker"])
def test_two_environments_on_one_database_with_one_url_for_two_brokers(deploy):
    ours, theirs = deploy(), deploy()
    crash(ours)
    [origin] = rows(ours, "origin")
    ours.database.execute(
        "INSERT INTO celery_safeguards_heartbeat (id, namespace, origin, hostname, abilities, "
        f"seen_at) SELECT 1, namespace, '{origin}', 'ours', '{{}}', 2 * created_at FROM {TABLE}"
    )
    same_url = {**behind_one_url(ours, theirs), **on_database_of(ours)}
    assert relayed(theirs, **same_url) == []
    assert "stranded" not in problems(theirs, **same_url)


@pytest.mark.deployment(aliases=["reporting"])
def test_a_restored_copy_under_a_second_alias(site):
    crash(site)
    restore(site, site, "reporting")
    worker = site.start_worker(pool="solo")
    site.ledger.wait_for("ran")
    worker.wait_for_log("Leaving overdue tasks in database 'reporting'")
    assert (rows(site, alias="reporting"), site.ledger.count("ran")) == (["waiting"], 1)
    assert problems(site) == {}


def test_a_broker_that_was_replaced_is_reported_and_its_rows_adopted(deploy):
    old, new = deploy(), deploy()
    crash(old)
    moved = on_database_of(old)
    new.start_worker(pool="solo", **moved).wait_for_log("Leaving overdue tasks")
    assert "`manage.py safeguards adopt`" in problems(new, **moved)["stranded"]
    assert "nothing here sends it" in new.manage("safeguards", "show", "committed", **moved).stdout
    assert "Would adopt 1" in new.manage("safeguards", "adopt", "--dry-run", **moved).stdout
    assert new.ledger.count("ran") == 0

    new.manage("safeguards", "adopt", **moved)
    new.ledger.wait_for("ran")
    wait_until(lambda: problems(new, **moved) == {})


def test_a_row_of_release_0_1_is_sent(deploy):
    old, new = deploy(), deploy()
    crash(old)
    old.database.execute(f"UPDATE {TABLE} SET origin = DEFAULT")
    assert relayed(new, **on_database_of(old)) == ["committed"]


def test_where_credentials_allow_no_marker_the_url_stands_in(deploy):
    ours, theirs = deploy(), deploy()
    for site in (ours, theirs):
        keys = ("resetkeys", "~celery", "~celery\x06*", "~celery-*", "~_kombu*")
        site.broker.server.client().execute_command("ACL", "SETUSER", "default", *keys)
    crash(ours)
    assert relayed(theirs, **on_database_of(ours)) == []
    assert relayed(ours) == ["committed"]


@pytest.mark.deployment(broker="rabbitmq")
def test_a_rabbitmq_user_who_may_declare_only_celerys_own(site):
    rights = {"configure": "^celery$", "write": ".*", "read": ".*"}
    site.broker.server.api("PUT", f"permissions/{site.broker.space}/guest", **rights)
    crash(site)
    assert relayed(site) == ["committed"]


@pytest.mark.deployment(proxied=["broker"])
def test_a_broker_that_had_its_own_token_when_the_row_was_written_is_another(deploy):
    ours, theirs = deploy(), deploy()
    theirs.run(lambda: tasks.job.apply_async(queue="other"))
    crash(ours)
    assert relayed(theirs, **behind_one_url(ours, theirs), **on_database_of(ours)) == []


@pytest.mark.deployment(aliases=["shop"])
def test_a_database_that_its_writer_knows_by_another_of_our_aliases(site):
    crash(site, database_settings={"NAME": site.database.names["shop"]})
    site.database.execute(f"UPDATE {TABLE} SET due_at = 0", "shop")
    site.start_worker(pool="solo")
    site.ledger.wait_for("ran")
    assert site.ledger.values("ran") == ["committed"]
