"""The broker loses messages, or is told to."""

import json

import pytest

from celery_safeguards.relay import publisher
from celery_safeguards.revocation.sweep.messages import Finalizer
from celery_safeguards.tasks import revoke_scope
from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import (
    DUPLICATE,
    HASTY,
    TABLE,
    column,
    drain,
    send,
    started,
    states,
    wait_for_states,
    wait_until_held,
    wait_until_observed,
)
from tests.project.probes import pause_at
from tests.support.servers import Redis
from tests.support.waiting import assert_stays, wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], backend="sqlite")

SLOW_CENSUS = "tests.integration.tracking.slow_census"
RESENT = "the broker has lost them"


def occupy(site, **options):
    """A worker that takes one more message at most, until the gate is released."""
    worker = site.start_worker("--prefetch-multiplier=1", **options)
    wait_until_observed(site, "served")
    gate = site.hold("busy")
    site.run(lambda: tasks.late.delay("busy", "busy"))
    gate.wait_for_arrival()
    return worker, gate


@pytest.mark.parametrize("fault", ["restart", "flush"])
def test_what_redis_has_lost_runs_once_and_the_oldest_first(site, fault):
    send(site, "quiet", *range(60))
    site.run(lambda: [tasks.quiet.delay(n).id for n in range(60, 120)])
    wait_for_states(site, queued=120)
    if fault == "restart":
        site.broker.server.restart()
    else:
        site.broker.redis.client().flushall()
    site.start_worker(pool="solo")
    wait_for_states(site, succeeded=120)
    assert started(site) == list(range(120))


@pytest.mark.corner
def test_a_worker_that_holds_messages_outlives_a_restart_of_redis(site):
    worker = site.start_worker()
    with site.hold("work") as gate:
        send(site, "plain", *range(8))
        gate.wait_for_arrival()
        wait_until_held(site, 4)
        site.broker.server.restart()
        worker.wait_for_log("Connected to", count=2)
    wait_for_states(site, succeeded=8)
    assert worker.running and sorted(started(site)) == list(range(8))


def test_a_failover_to_a_stale_replica_loses_and_repeats_nothing(site):
    master = site.broker.redis.client()
    send(site, "plain", "old", "older")
    with Redis() as replica:
        stale = replica.client()
        for key in master.scan_iter():
            stale.restore(key, 0, master.dump(key))
        first = site.start_worker(pool="solo")
        wait_for_states(site, succeeded=2)
        first.stop()
        send(site, "plain", "new")
        site.broker.server.restart()
        for key in stale.scan_iter():
            master.restore(key, 0, stale.dump(key))
    site.start_worker(pool="solo").wait_for_log(DUPLICATE, count=2)
    wait_for_states(site, succeeded=3)
    assert started(site) == ["old", "older", "new"]


def test_a_failover_does_not_hide_the_loss_before_it(site):
    def losses():
        return publisher.for_callers(tasks.quiet.app).ask(lambda broker: broker.losses())

    redis = site.broker.redis.client()
    redis.flushall()
    site.run(losses)
    _, instants = redis.get("celery_safeguards.data").split(b":", 1)
    redis.set("celery_safeguards.data", b"another server:" + instants)
    flush, failover = site.run(losses)
    assert flush.longest_ago > 3600 > failover.longest_ago > failover.latest_ago


@pytest.mark.parametrize("fault", ["death", "lost connection"])
def test_a_message_that_was_lost_at_the_pop_runs(site, fault):
    worker, gate = occupy(site)
    redis = site.broker.redis.client()
    worker.process.send_signal(19)  # SIGSTOP, so that no audit comes between the two.
    send(site, "plain", "popped")
    assert redis.rpop("celery")
    if fault == "death":
        worker.kill()
        worker.start()
    else:
        redis.client_kill_filter(_type="pubsub")
        worker.process.send_signal(18)
    gate.release()
    wait_for_states(site, succeeded=2)
    assert started(site).count("popped") == 1


def test_what_a_dead_worker_left_unacked_comes_back_though_its_row_was_queued_late(site):
    worker, gate = occupy(site, tasks=HASTY)
    redis = site.broker.redis.client()
    worker.process.send_signal(19)
    [_, late] = send(site, "plain", "popped", "unacked")
    wait_for_states(site, running=1, queued=2)
    _, entry = map(json.loads, redis.rpop("celery", 2))
    redis.hset("unacked", entry["properties"]["delivery_tag"], json.dumps([entry, "", "celery"]))
    set_state = f"UPDATE {TABLE} SET state = '{{}}' WHERE task_id = '{late}'".format
    site.database.execute(set_state("waiting"))
    worker.kill()
    worker.start()
    gate.release()
    wait_for_states(site, succeeded=2, waiting=1)

    site.database.execute(set_state("queued"))
    wait_for_states(site, succeeded=3, timeout=15)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_purge_stays_done_even_if_a_worker_then_dies(site, broker):
    worker, gate = occupy(site)
    ids = send(site, "quiet", *range(5))
    if broker == "redis":
        assert site.client.app.control.purge() == 5
    else:
        with site.client.app.connection_for_write() as connection:
            connection.default_channel.queue_purge("celery")
    worker.kill()
    gate.release()
    worker.start()
    wait_for_states(site, succeeded=1, failed=5)
    assert started(site) == ["busy"] * 2
    assert "gone from its queue" in site.manage("safeguards", "show", ids[0]).stdout
    assert site.client.state(ids[0]) == "PENDING"
    assert site.manage("safeguards", "status", "--wait").returncode == 0
    site.manage("safeguards", "replay", *ids[:2])
    site.manage("safeguards", "discard", "--state=failed", "--no-input")
    wait_for_states(site, succeeded=3, revoked=3)


@pytest.mark.deployment(broker="rabbitmq")
def test_a_worker_that_starts_during_the_audit_is_not_taken_for_another_consumer(site):
    census = site.hold("census")
    occupy(site, tasks=[tasks, SLOW_CENSUS])
    send(site, "quiet", 1)
    with site.client.app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge("celery") == 1
    census.wait_for_arrival()
    site.start_worker(pool="solo", tasks=[tasks, SLOW_CENSUS])
    census.release()
    wait_for_states(site, running=1, failed=1)
    assert not site.database.execute(
        "SELECT 1 FROM celery_safeguards_observation WHERE kind = 'shared'"
    )


@pytest.mark.deployment(broker="rabbitmq", proxied=["broker"])
def test_nor_is_the_consumer_that_a_dead_worker_has_left_behind(site):
    worker, gate = occupy(site)
    worker.process.send_signal(19)  # SIGSTOP, so that no audit comes before its death.
    send(site, "quiet", "lost")
    with site.client.app.connection_for_write() as connection:
        assert connection.default_channel.queue_purge("celery") == 1
    site.broker.proxy.stall()  # So RabbitMQ does not see its connection close.
    worker.kill()
    gate.release()
    site.start_worker(pool="solo", celery=site.broker.settings(direct=True))
    assert_stays(lambda: states(site).total() == 2, seconds=6)
    site.broker.proxy.restore()
    wait_for_states(site, succeeded=1, failed=1)


@pytest.mark.deployment(broker="rabbitmq", proxied=["broker"])
def test_nor_that_of_a_lost_connection(site):
    worker, _ = occupy(site)
    site.broker.proxy.cut()
    worker.wait_for_log("Connected to", count=2)
    wait_until_observed(site, "cut")
    with site.client.app.connection_for_write() as connection:
        channel = connection.default_channel
        channel.basic_qos(0, 1, False)
        # It stands in for the one that RabbitMQ would keep.
        channel.basic_consume("celery", callback=lambda _: None)
        worker.process.send_signal(19)
        send(site, "quiet", *range(6))
        assert channel.queue_purge("celery")
        worker.process.send_signal(18)
        assert_stays(lambda: states(site).total() == 7, seconds=6)
    wait_until(lambda: site.client.app.control.purge() or states(site)["failed"])
    wait_until(lambda: states(site)["failed"])
    assert states(site).total() == 7


@pytest.mark.parametrize(("seen_after", "outcome"), [(-1000, "failed"), (500_000, "succeeded")])
def test_a_loss_covers_only_what_was_sent_before_it_was_seen(site, seen_after, outcome):
    worker = site.start_worker(pool="solo")
    wait_until_observed(site, "served")
    worker.stop()
    [task_id] = send(site, "quiet", "x")
    wait_for_states(site, queued=1)
    redis, seen_at = site.broker.redis.client(), column(site, "aged_from", task_id) + seen_after
    redis.delete("celery")
    redis.set("celery_safeguards.data", f"{redis.info()['run_id']}:{seen_at}:0:{seen_at}")
    worker.start()
    wait_for_states(site, **{outcome: 1})


def test_evicted_tasks_are_gone_though_our_own_keys_were_evicted_too(site):
    send(site, "plain", *range(20))
    redis = site.broker.redis.client()
    redis.config_set("maxmemory-policy", "allkeys-random")
    redis.config_set("maxmemory", 1)
    wait_until(lambda: not redis.dbsize())
    redis.config_set("maxmemory", 0)
    site.start_worker(pool="solo")
    wait_for_states(site, failed=20)
    assert not started(site)


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_backlog_is_no_loss(site, broker):
    worker, gate = occupy(site)
    send(site, "quiet", *range(300), priority=6)
    send(site, "quiet", "nobody reads this", queue="unread")
    assert_stays(lambda: states(site)["failed"] == 0, seconds=2)
    send(site, "quiet", *range(300, 310), priority=0)
    assert_stays(lambda: states(site) == {"queued": 311, "running": 1}, seconds=5)
    gate.release()
    wait_for_states(site, succeeded=311, queued=1)
    assert RESENT not in worker.logs() and DUPLICATE not in worker.logs()


@pytest.mark.deployment(broker="rabbitmq")
def test_nor_is_what_a_full_pool_of_greenlets_has_yet_to_read(site):
    site.start_worker(pool="gevent", concurrency=2, tasks=[tasks, SLOW_CENSUS])
    wait_until_observed(site, "served")
    with site.hold("work"):
        send(site, "plain", *range(7))
        for _ in range(2):  # The second begins after the first one's verdict.
            site.ledger.wait_for("census", site.ledger.count("census") + 1)
        assert states(site) == {"running": 2, "queued": 5}


def test_a_loss_is_found_behind_a_newer_backlog(site):
    occupy(site)
    send(site, "quiet", "lost")
    redis = site.broker.redis.client()
    # As if it had been sent a while before the others.
    site.database.execute(
        f"UPDATE {TABLE} SET aged_from = aged_from - 1500000 WHERE state = 'queued'"
    )
    send(site, "quiet", "later")
    redis.rpop("celery")
    wait_until(lambda: states(site)["queued"] == 1)
    assert site.client.queue_length() == 1


def test_after_a_restart_of_the_database_missing_tasks_are_only_reported(site):
    doomed = site.start_worker()
    with site.hold("work") as gate:
        [running] = send(site, "late", "running")
        gate.wait_for_arrival()
        doomed.kill()
    send(site, "plain", "queued")
    site.database.server.restart()
    site.broker.server.restart()
    site.start_worker(pool="solo")
    wait_for_states(site, failed=2)
    assert (started(site), site.client.state(running)) == (["running"], "PENDING")
    status = site.manage("safeguards", "status", "--check", check=False)
    assert "replay --state failed" in status.stderr
    site.manage("safeguards", "replay", "--state", "failed")
    wait_for_states(site, succeeded=2)


def test_a_lost_task_whose_body_was_too_large_to_keep_fails(site):
    task_id = site.run(lambda: tasks.plain.delay("x" * 300_000))
    wait_for_states(site, queued=1)
    site.broker.redis.client().flushall()
    site.start_worker(pool="solo")
    assert "too large to keep" in str(site.client.wait_for_state(task_id, "FAILURE"))
    drain(site)
    [shown] = json.loads(site.manage("safeguards", "show", task_id, "--json").stdout)
    assert shown["state"] == "failed"


def test_results_that_no_other_consumer_has_stored_do_not_make_a_queue_shared(site):
    worker = site.start_worker("--prefetch-multiplier=1")
    with site.hold("work") as first:
        send(site, "late", "first", task_id="twice")
        first.wait_for_arrival()
        busy = site.hold("busy")
        site.run(lambda: tasks.late.delay("busy", "busy"))
        send(site, "late", "second", task_id="twice")
        revoked, _ = send(site, "plain", "revoked", "other")
    busy.wait_for_arrival()
    site.client.app.backend.mark_as_revoked(revoked)
    site.broker.redis.client().flushall()
    worker.wait_for_log(RESENT)
    busy.release()
    wait_for_states(site, succeeded=5)


@pytest.mark.deployment(backend=None)
def test_what_a_sweep_has_yet_to_end_is_not_missing(site):
    occupy(site)
    send(site, "scoped", 7, 7, 7)
    other = site.start_producer()

    def sweep_slowly():
        stock = Finalizer.end_each
        Finalizer.end_each = lambda *args: pause_at("sweep") or stock(*args)
        revoke_scope("job:7", created_before=None)

    with site.hold("sweep") as gate:
        site.producer.begin(sweep_slowly)
        gate.wait_for_arrival()
        assert site.client.queue_length() == 0
        assert_stays(lambda: states(site)["queued"] == 3, seconds=7)
        # Nor does it hold up a recovery.
        [lost] = send(site, "quiet", "lost", producer=other)
        redis = site.broker.redis.client()
        redis.delete("celery", "celery_safeguards.data")
        wait_until(lambda: any(lost.encode() in entry for entry in redis.lrange("celery", 0, -1)))
        assert site.client.queue_length() == 1
    site.producer.result()
    assert states(site) == {"revoked": 3, "running": 1, "queued": 1}


@pytest.mark.deployment(append_only=True)
@pytest.mark.parametrize("then", ["a death", "a restart", "a caller with no INFO"])
def test_a_purge_is_not_undone_by_a_fault_that_cannot_explain_it(site, then):
    worker = site.start_worker(pool="threads", concurrency=8)
    wait_until_observed(site, "served")
    worker.kill() if then == "a death" else worker.stop()
    send(site, "plain", 1, 2, 3)
    if then == "a caller with no INFO":
        acl = ["web", "on", ">secret", "~*", "&*", "+@all", "-@dangerous"]
        site.broker.redis.client().execute_command("ACL", "SETUSER", *acl)
        url = site.broker.redis.url.replace("//", "//web:secret@")
        send(site, "plain", 4, producer=site.start_producer(celery={"broker_url": url}))
    count = site.client.app.control.purge()
    if then == "a restart":
        site.broker.server.restart()
    worker.start()
    wait_for_states(site, failed=count)
    assert not started(site)


def test_a_queued_task_stays_discarded(site):
    [task_id] = send(site, "plain", "unwanted")
    for _ in range(3):
        last = site.manage("safeguards", "discard", task_id, "--no-input", check=False)
    assert "its arguments were not kept" in last.stderr
    site.start_worker(pool="solo").wait_for_log(DUPLICATE)
    assert (started(site), site.client.state(task_id)) == ([], "REVOKED")


@pytest.mark.corner
@pytest.mark.deployment(proxied=["broker"], backend=None)
@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_outlives_a_late_ack_on_a_connection_that_is_gone(site, pool):
    worker = site.start_worker(pool=pool, concurrency=2)
    with site.hold("work") as gate:
        send(site, "late", "x")
        gate.wait_for_arrival()
        site.broker.proxy.refuse()
        worker.wait_for_log("Cannot connect to")
        site.broker.proxy.restore()
        worker.wait_for_log("Connected to", count=2)
    worker.wait_for_log("succeeded in")
    send(site, "late", "y")
    wait_for_states(site, succeeded=2)
    assert worker.running and started(site) == ["x", "y"]


def test_a_worker_with_no_remote_control_is_not_waited_for(site):
    site.start_worker(
        queues=["other"], pool="solo", tasks=[*HASTY, "tests.integration.tracking.first_in_rank"]
    )
    _, gate = occupy(site, celery={"worker_enable_remote_control": False})
    send(site, "quiet", "purged")
    site.broker.redis.client().delete("celery")
    gate.release()
    wait_for_states(site, succeeded=1)
