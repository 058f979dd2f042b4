"""Of all copies of a message one starts, and what Celery repeats on purpose still repeats."""

import time

import pytest
from celery import chord
from django.db import transaction
from kombu import Exchange, Queue
from kombu.common import Broadcast

from celery_safeguards import revoke
from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import (
    DUPLICATE,
    TABLE,
    column,
    drain,
    entries,
    redeliver,
    send,
    started,
    states,
    wait_for_states,
)
from tests.project import app
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


@pytest.mark.parametrize(("plugin", "starts"), [(False, 3), (True, 1)])
def test_a_copy_of_a_running_or_ended_task_is_dropped(deploy, plugin, starts):
    site = deploy(plugin=plugin)
    [task_id] = send(site, "plain", "x")
    [entry] = entries(site)
    with site.hold("work") as gate:
        site.start_worker(concurrency=2)
        gate.wait_for_arrival()
        redeliver(site, entry)
        drain(site) if plugin else gate.wait_for_arrival(2)
    site.client.wait_for_state(task_id, "SUCCESS")
    redeliver(site, entry)
    drain(site) if plugin else site.ledger.wait_for("finished", 3)
    assert len(started(site)) == starts


@pytest.mark.corner
def test_a_copy_leaves_result_and_workflow_alone_even_if_it_has_expired(site):
    @site.run
    def ids():
        members = [tasks.plain.s("a").set(expires=3600), tasks.plain.s("b", "second")]
        return [each.id for each in chord(members)(tasks.after.s()).parent.results]

    first = entries(site)[0]
    with site.hold("second") as gate:
        worker = site.start_worker(concurrency=2)
        gate.wait_for_arrival()
        site.client.wait_for_state(ids[0], "SUCCESS")
        redeliver(site, first)
        first["headers"]["expires"] = "2020-01-01T00:00:00+00:00"
        redeliver(site, first)
        worker.wait_for_log(DUPLICATE, count=2)
        assert site.client.state(ids[0]) == "SUCCESS"
        assert not site.ledger.count("after")
    assert site.ledger.wait_for("after")[0].value == [["a", "b"]]


def test_a_copy_that_expires_in_a_workers_hands_leaves_the_result_alone(site):
    [task_id] = send(site, "plain", "x")
    [entry] = entries(site)
    worker = site.start_worker()
    site.client.wait_for_state(task_id, "SUCCESS")
    with site.hold("note") as gate:
        site.client.send_task("note")
        gate.wait_for_arrival()
        soon = time.time() + 2
        entry["headers"]["expires"] = time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(soon))
        redeliver(site, entry)
        wait_until(lambda: time.time() > soon)
    worker.wait_for_log(DUPLICATE)
    assert site.client.state(task_id) == "SUCCESS"


@pytest.mark.corner
@pytest.mark.parametrize(
    ("pool", "broker", "database"),
    [
        ("prefork", "redis", "postgres"),
        ("gevent", "rabbitmq", "mysql"),
        ("threads", "redis", "sqlite"),
    ],
)
def test_what_celery_repeats_on_purpose_still_repeats(site, pool, broker, database):
    worker = site.start_worker(pool=pool, concurrency=2)

    @site.run
    def ids():
        for _ in range(2):
            tasks.plain.apply_async(["twice"], task_id="twice")
        calls = tasks.retries.s(12), tasks.replaced.s(), tasks.rejects.s(True)
        return [call.delay().id for call in calls]

    # Not the first: with no countdown, Celery may store one try's RETRY over the next one's result.
    for task_id in ids[1:]:
        site.client.wait_for_state(task_id, "SUCCESS")
    wait_for_states(site, succeeded=6)
    assert sorted(started(site)) == ["replacement", "twice", "twice"]
    assert site.ledger.values("tried") == list(range(13))
    assert site.ledger.count("rejecting") == 2
    assert DUPLICATE not in worker.logs()
    shown = site.manage("safeguards", "show", ids[0]).stdout
    assert shown.count("it was retried after KeyError") == 9 and "passed" not in shown


BOTH = Exchange("both", type="topic")


def routes():
    """A broadcast queue gets its unique name when it is made."""
    sides = [Queue(name, BOTH, "news") for name in ("left", "right")]
    return {"task_queues": [Queue("celery"), *sides, Broadcast("everyone")]}


@pytest.mark.deployment(celery=routes())
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_message_starts_once_in_each_queue_and_restarts_in_its_own(site, broker):
    left, right = (
        site.start_worker(queues=[name, "everyone"], celery=routes()) for name in ("left", "right")
    )
    site.start_worker(queues=["celery"], pool="solo")
    wait_until(lambda: left.ping() and right.ping())
    send(site, "plain", "broadcast", queue="everyone")
    site.ledger.wait_for("finished", 2)
    with site.hold("work") as gate:
        send(site, "late", "news", exchange="both", routing_key="news")
        gate.wait_for_arrival(2)
        left.kill()
        left.start()
        gate.wait_for_arrival(3)
    wait_for_states(site, succeeded=2)
    assert sorted(site.ledger.values("finished", "process", value="news")) == sorted(
        [left.name(), right.name()]
    )


RETRY_BY_BROKER = {
    "task_queues": [
        Queue(
            "celery",
            queue_arguments={"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "celery"},
        )
    ]
}


@pytest.mark.deployment(broker="rabbitmq", celery=RETRY_BY_BROKER)
def test_a_dead_letter_loop_brings_a_task_back(site):
    site.start_worker()
    send(site, "rejects", False)
    wait_for_states(site, succeeded=1)
    assert site.ledger.count("rejecting") == 2


def test_each_ending_is_recorded_with_the_arguments_that_a_replay_needs(site):
    [expired] = send(site, "plain", "secret", expires=0.01)
    [good] = send(site, "plain", "secret")
    [bad] = send(site, "breaks", "secret")
    [hidden] = send(site, "breaks", "secret", argsrepr="(***)")
    site.run(lambda: (tasks.breaks.si() | tasks.plain.si("secret").set(argsrepr="")).delay().id)
    [cancelled] = send(site, "plain", "secret", countdown=3)
    send(site, "chatty", 1)
    send(site, "undecorated", 1)
    overrun = site.run(lambda: tasks.overruns.delay())
    with site.hold("work") as gate:
        worker = site.start_worker()
        gate.wait_for_arrival()
        wait_until(worker.ping)
        site.client.app.control.revoke(cancelled, reply=True, limit=1, timeout=30)
    wait_for_states(site, succeeded=1, errored=4, revoked=2)
    reasons = {each: column(site, "reason", each) for each in (bad, overrun, expired, cancelled)}
    assert reasons == {
        bad: "it raised ValueError",
        overrun: "it passed its hard time limit",
        expired: "it expired before it could run",
        cancelled: "its id was revoked through Celery",
    }
    rows = site.database.execute(f"SELECT task_id, m::text, body FROM {TABLE} m")
    keeping = {task_id for task_id, text, body in rows if "secret" in text or b"secret" in body}
    assert keeping == {expired, bad, cancelled}

    assert site.manage("safeguards", "status", "--check").returncode == 0
    assert (
        "nothing to replay"
        in site.manage("safeguards", "replay", "--task", "tracking.breaks").stdout
    )
    assert "not kept" in site.manage("safeguards", "replay", good, hidden, check=False).stderr
    site.manage("safeguards", "replay", bad)
    site.ledger.wait_for("started", 3, value="breaks")


@pytest.mark.deployment(safeguards={"ALL_TASKS": True}, aliases=["shop"])
def test_with_all_tasks_a_task_is_tracked_in_the_database_of_its_transaction(site):
    @site.run
    def _():
        with transaction.atomic("shop"):
            tasks.undecorated.delay("ours")
            app.send_task("of.another.service", queue="theirs")

    assert states(site, "shop") == {"queued": 1}
    [entry] = entries(site)
    redeliver(site, entry)
    site.start_worker().wait_for_log(DUPLICATE)
    wait_for_states(site, alias="shop", succeeded=1)
    assert (started(site), states(site)) == (["ours"], {})


@pytest.mark.deployment(aliases=["shop"], safeguards={"REQUEUE_DELAY": 600})
def test_a_task_is_parked_in_its_own_row_and_released_from_there(site):
    site.start_worker(pool="solo", tasks=[])

    @site.run
    def _():
        with transaction.atomic("shop"):
            for _ in range(2):  # One id that is sent twice is two tasks.
                tasks.plain.apply_async(["x"], task_id="twice")

    wait_for_states(site, alias="shop", parked=2)
    site.start_worker(pool="solo")
    wait_for_states(site, alias="shop", succeeded=2)
    assert (started(site), states(site)) == (["x", "x"], {})


def test_a_task_with_no_row_runs_and_gets_one(site):
    send(site, "plain", "x")
    [entry] = entries(site)
    site.database.execute(f"DELETE FROM {TABLE}")
    redeliver(site, entry)
    site.start_worker().wait_for_log(DUPLICATE)
    wait_for_states(site, succeeded=1)
    assert started(site) == ["x"]


@pytest.mark.deployment(proxied=["database"], safeguards={"REQUEUE_DELAY": 1})
def test_with_the_database_away_a_first_copy_runs_and_is_recorded_later(site):
    site.run(lambda: None)
    site.database.proxy.refuse()
    site.run(lambda: [tasks.plain.delay("first"), tasks.scoped.delay("scoped")])
    redeliver(site, entries(site)[0])
    worker = site.start_worker()
    drain(site)
    assert started(site) == ["first"]
    site.database.proxy.restore()
    worker.wait_for_log(DUPLICATE)
    wait_for_states(site, succeeded=2)
    assert started(site) == ["first", "scoped"]


@pytest.mark.deployment(celery={"broker_transport_options": {"visibility_timeout": 2}})
def test_far_off_tasks_wait_in_the_table_by_default(site):
    send(site, "plain", "before any worker", countdown=700)
    assert states(site) == {"queued": 1}
    site.start_worker()
    wait_for_states(site, held=1)
    send(site, "plain", "by its caller", countdown=3)
    site.run(lambda: tasks.retries.delay(1, countdown=3))
    wait_until(lambda: states(site)["held"] >= 2)
    wait_for_states(site, held=1, succeeded=2)
    assert started(site) == ["by its caller"]


def test_the_last_worker_leaves_a_message_for_an_autoscaler(site):
    first, last = site.start_worker(pool="solo"), site.start_worker(pool="solo")
    wait_until(lambda: len(site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat")) == 2)
    [sooner] = send(site, "plain", 1, countdown=3000)
    send(site, "plain", 2, 3, countdown=6000)
    first.stop()
    assert (states(site), entries(site)) == ({"held": 3}, [])
    last.stop()
    assert [entry["headers"]["id"] for entry in entries(site)] == [sooner]
    last.start()
    wait_for_states(site, held=3)


@pytest.mark.corner
def test_a_task_can_be_terminated_after_its_copy_was_dropped(site):
    [task_id] = send(site, "plain", "x")
    [entry] = entries(site)
    with site.hold("work") as gate:
        site.start_worker(concurrency=2)
        gate.wait_for_arrival()
        redeliver(site, entry)
        drain(site)
        site.client.app.control.revoke(task_id, terminate=True)
        wait_for_states(site, revoked=1)
    assert not site.ledger.count("finished")


@pytest.mark.deployment(proxied=["database"])
def test_a_task_that_was_sent_back_takes_over_its_own_late_claim(site):
    worker = site.start_worker()
    send(site, "scoped", "first")
    wait_for_states(site, succeeded=1)
    send(site, "scoped", "x", countdown=1)
    site.database.proxy.stall()
    worker.wait_for_log("Cannot read cutoffs or claims")
    site.database.proxy.restore()
    wait_for_states(site, succeeded=2)
    assert started(site) == ["first", "x"] and DUPLICATE not in worker.logs()


def with_topics():
    feeds = Queue("feeds", Exchange("feeds", type="topic"), routing_key="feed.#")
    return {"task_queues": [Queue("celery"), feeds]}


@pytest.mark.deployment(celery=with_topics())
def test_in_a_thread_each_ending_has_its_true_state_and_signal(site):
    send(site, "plain", 1, expires=-1)
    send(site, "scoped", 1, queue="feeds", routing_key="feed.import.17")
    site.run(revoke, "job:1")
    site.run(lambda: (tasks.cancelled.delay().id, tasks.quiet.map([2]).delay().id))
    site.start_worker(pool="threads", queues=["celery", "feeds"])

    wait_for_states(site, revoked=2, errored=1, succeeded=1)
    site.ledger.wait_for("skipped", 2)
    assert sorted(site.ledger.values("skipped")) == [["expired", "celery"], ["revoked", "feeds"]]
    assert started(site).count("cancelled") == 1
