"""A worker, or one of its pool processes, dies. And a live one is not taken for dead."""

import os
import signal

import psutil
import pytest
from celery import VERSION, chain, chord
from django.db import transaction

from tests.integration.commit.helpers import on_database_of, restore
from tests.integration.tracking import slow_pipe, tasks
from tests.integration.tracking.helpers import (
    HASTY,
    TABLE,
    column,
    drain,
    entries,
    on_another_host,
    send,
    started,
    states,
    wait_for_states,
    wait_until_held,
    wait_until_observed,
)
from tests.support.waiting import assert_stays, wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])

DIED = "has died"


def start_watcher(site, **options):
    """A worker that takes none of the test's tasks."""
    return site.start_worker(pool="solo", queues=["other"], **options)


def wait_for_signs_of_life(site, count):
    facts = "SELECT facts FROM celery_safeguards_worker WHERE facts LIKE '%\"is_on_broker\": true%'"
    wait_until(lambda: len(site.database.execute(facts)) == count)


@pytest.mark.parametrize(
    ("pool", "broker", "database", "is_remote"),
    [
        pytest.param("prefork", "redis", "postgres", True, marks=pytest.mark.corner),
        ("threads", "rabbitmq", "mysql", True),
        ("gevent", "redis", "pgbouncer", True),
        ("prefork", "sqs", "psycopg2", False),
        ("threads", "sqlite", "sqlite", False),
    ],
)
def test_each_task_of_a_killed_worker_runs_or_ends_loudly(site, pool, broker, database, is_remote):
    options = {"tasks": HASTY} if database == "pgbouncer" else {}
    host = on_another_host(site) if is_remote else {}
    doomed = site.start_worker(pool=pool, concurrency=2, **options, **host)
    with site.hold("work") as gate:
        [safe], [unsafe] = send(site, "late", "late"), send(site, "plain", "plain")
        gate.wait_for_arrival(2)
        send(site, "plain", "prefetched")
        wait_until_held(site, 1)
        if is_remote:
            wait_for_signs_of_life(site, 1)
        doomed.kill()
    site.start_worker(pool="solo", **options)
    wait_for_states(site, succeeded=2, failed=1)
    assert sorted(started(site)) == ["late", "late", "plain", "prefetched"]
    assert site.client.state(safe) == "SUCCESS"
    assert type(site.client.wait_for_state(unsafe, "FAILURE")).__name__ == "WorkerLostError"
    assert "outcome is unknown" in site.ledger.wait_for("given up", value=unsafe)[0].reason


def test_a_lost_task_ends_its_workflows_and_can_be_replayed(site):
    doomed = site.start_worker(concurrency=2)

    with site.hold("work") as gate:

        @site.run
        def ids():
            steps = chain(
                tasks.handled.s("step").on_error(tasks.alarm.s()), tasks.after.s()
            ).delay()
            body = chord([tasks.plain.s("member"), tasks.plain.s("other", "open")])(tasks.after.s())
            return steps.parent.id, steps.id, body.id

        gate.wait_for_arrival(2)
        doomed.kill()
    site.start_worker()
    for task_id in ids:
        site.client.wait_for_state(task_id, "FAILURE")
    wait_for_states(site, succeeded=1, failed=2)
    assert site.ledger.values("alarm") == site.ledger.values("on_failure") == ["WorkerLostError"]
    assert site.manage("safeguards", "status", "--check", check=False).returncode == 1
    site.manage("safeguards", "replay", ids[0])
    assert site.ledger.wait_for("after")[0].value == ["step"]


@pytest.mark.deployment(safeguards={"RENAMED": {"tracking.plain": "tracking.handled"}})
def test_a_lost_task_that_was_sent_under_an_old_name_has_its_handlers_called(site):
    doomed = site.start_worker(pool="solo")
    with site.hold("work") as gate:
        send(site, "plain", "x")
        gate.wait_for_arrival()
        doomed.kill()
    site.start_worker(pool="solo")
    site.ledger.wait_for("on_failure")


# These store a result's date with no zone.
NAIVE_DATES = {
    "sqlalchemy": {"backend": "sqlite", "celery": {"timezone": "America/St_Johns"}},
    "django-db": {
        "apps": ["django_celery_results"],
        "celery": {"result_backend": "django-db"},
        "settings": {"USE_TZ": False, "TIME_ZONE": "America/Chicago"},
    },
}


@pytest.mark.parametrize("results", ["redis", *NAIVE_DATES])
def test_a_task_that_had_finished_keeps_its_result(deploy, results):
    site = deploy(**NAIVE_DATES.get(results, {}))
    doomed = site.start_worker()
    with site.hold("ended") as gate:
        [task_id] = send(site, "slow_to_end", "x")
        gate.wait_for_arrival()
        doomed.kill()
    site.start_worker()
    wait_for_states(site, succeeded=1)
    send(site, "quiet", "next")
    wait_for_states(site, succeeded=2)
    state = site.run(lambda: tasks.plain.AsyncResult(task_id).state)
    assert (started(site), state) == (["x", "next"], "SUCCESS")


@pytest.mark.corner
@pytest.mark.parametrize("name", ["late", "plain"])
def test_a_chord_outlives_a_death_just_after_a_members_result(site, name):
    doomed = site.start_worker(tasks=[tasks, "tests.integration.tracking.slow_chord"])
    with site.hold("chord") as gate:
        site.run(lambda: chord([getattr(tasks, name).s("a"), tasks.plain.s("b")])(tasks.after.s()))
        gate.wait_for_arrival()
        doomed.kill()
    site.start_worker()
    if name == "plain":
        [given_up] = site.ledger.wait_for("given up")
        assert "its chord may still wait" in given_up.reason
        assert (site.client.state(given_up.value), started(site).count("a")) == ("SUCCESS", 1)
        site.manage("safeguards", "replay", given_up.value)
    wait_for_states(site, succeeded=3)
    assert site.ledger.values("after") == [[["a", "b"]]]


def test_a_task_from_before_the_database_moved_starts_again_after_a_death(deploy):
    old, new = deploy(), deploy()
    send(old, "late", "x")
    old.producer.kill()
    restore(old, new)
    start_watcher(old, **on_database_of(new))
    wait_until_observed(new, "known")
    with old.hold("work") as gate:
        doomed = old.start_worker(**on_database_of(new))
        gate.wait_for_arrival()
        doomed.kill()
    old.start_worker(**on_database_of(new))
    wait_for_states(new, succeeded=1)


def test_a_chords_member_is_on_record_without_its_workers_main_process(site):
    worker = site.start_worker()
    with site.hold("work") as gate:
        site.run(lambda: chord([tasks.plain.s("a"), tasks.plain.s("b")])(tasks.after.s()))
        gate.wait_for_arrival()
        os.kill(worker.pid, signal.SIGSTOP)
    wait_for_states(site, succeeded=1, queued=1)
    worker.kill()


@pytest.mark.corner
def test_a_cold_shutdown_ends_what_it_cuts_off_and_spends_no_restart(site):
    options = {"safeguards": {"MAX_RESTARTS": 0}, "concurrency": 2}
    worker = site.start_worker(**options)
    with site.hold("work") as gate:
        # Celery 5.4 takes this for the death of a pool process, where its own options decide.
        name = "late" if VERSION >= (5, 7) else "resilient"
        [safe], [unsafe] = send(site, name, "late"), send(site, "plain", "plain")
        gate.wait_for_arrival(2)
        worker.process.stop(signal.SIGQUIT)
    assert type(site.client.wait_for_state(unsafe, "FAILURE")).__name__ == "WorkerLostError"
    worker.start()
    wait_for_states(site, succeeded=1, failed=1)
    assert sorted(started(site)) == ["late", "late", "plain"]
    assert column(site, "restarts", safe) == 0


@pytest.mark.corner
def test_a_dead_pool_process_follows_celerys_options_and_its_loop_ends(site):
    site.start_worker(concurrency=2, safeguards={"MAX_RESTARTS": 2})

    @site.run
    def ids():
        return [
            t.apply_async(link_error=tasks.alarm.s()).id for t in (tasks.dies, tasks.dies_again)
        ]

    wait_for_states(site, failed=2, timeout=90)
    drain(site)
    assert sorted(started(site)) == ["dies", *["dies again"] * 3]
    assert [site.client.state(task_id) for task_id in ids] == ["FAILURE"] * 2
    assert site.ledger.values("alarm") == ["WorkerLostError"] * 2


@pytest.mark.deployment(broker="rabbitmq", safeguards={"MAX_RESTARTS": 1})
def test_a_task_that_kills_its_worker_is_given_up_on(site):
    task_id = site.run(lambda: tasks.kills_worker.delay())
    for _ in range(2):
        site.start_worker(wait=False, pool="solo").wait_for_exit()
    site.start_worker(pool="solo")
    site.client.wait_for_state(task_id, "FAILURE")
    wait_for_states(site, failed=1)
    assert started(site) == ["kills"] * 2


@pytest.mark.deployment(
    broker="rabbitmq",
    proxied=["broker"],
    celery={"worker_cancel_long_running_tasks_on_connection_loss": True},
)
@pytest.mark.parametrize("pool", [pytest.param("prefork", marks=pytest.mark.corner), "gevent"])
def test_a_task_that_is_cancelled_for_a_lost_connection_starts_again(site, pool):
    worker = site.start_worker(pool=pool, concurrency=2)
    with site.hold("work") as gate:
        send(site, "late", "x")
        gate.wait_for_arrival()
        site.broker.proxy.cut()
        gate.wait_for_arrival(2, timeout=60)
    wait_for_states(site, succeeded=1)
    assert site.ledger.values("finished") == ["x"]
    assert "_on_retry()" not in worker.logs()


@pytest.mark.deployment(tasks=HASTY, proxied=["database", "broker"])
@pytest.mark.parametrize("trouble", ["frozen", "draining", "no database", "no broker"])
def test_a_live_worker_is_not_taken_for_dead(site, trouble):
    """Each trouble outlasts the quick proofs. With no database, it outlasts the silence too."""
    direct = {
        "celery": site.broker.settings(direct=True),
        "database_settings": {"PORT": site.database.server.port},
    }
    worker, watcher = site.start_worker(**on_another_host(site)), start_watcher(site, **direct)
    family = [psutil.Process(worker.pid), *psutil.Process(worker.pid).children()]
    with site.hold("work") as gate:
        send(site, "plain", "x")
        gate.wait_for_arrival()
        wait_for_signs_of_life(site, 2)
        {
            "frozen": lambda: [process.suspend() for process in family],
            "draining": worker.begin_stop,
            "no database": site.database.proxy.refuse,
            "no broker": site.broker.proxy.refuse,
        }[trouble]()
        assert_stays(
            lambda: DIED not in watcher.logs(), seconds=11 if trouble == "no database" else 5
        )
        for process in family:
            process.resume()
        site.database.proxy.restore()
        site.broker.proxy.restore()
    wait_for_states(site, succeeded=1)
    assert started(site) == ["x"] and DIED not in watcher.logs()


@pytest.mark.deployment(tasks=HASTY, broker="rabbitmq")
def test_nor_is_one_that_is_stuck_in_a_c_call(site):
    watcher = start_watcher(site)
    site.start_worker(pool="solo", **on_another_host(site))
    wait_for_signs_of_life(site, 2)
    send(site, "stuck", 5)
    wait_for_states(site, succeeded=1)
    assert started(site) == ["stuck"] and DIED not in watcher.logs()


@pytest.mark.deployment(tasks=HASTY, proxied=["database", "broker"], append_only=True)
def test_nor_is_the_fleet_after_an_outage_of_both(site):
    fleet = [site.start_worker(**on_another_host(site)) for _ in range(2)]
    with site.hold("work") as gate:
        send(site, "plain", 1)
        gate.wait_for_arrival()
        wait_for_signs_of_life(site, 2)
        site.database.proxy.refuse()
        site.broker.proxy.refuse()
        assert_stays(lambda: states(site) == {"running": 1}, seconds=9)
        site.broker.proxy.restore()
        site.database.proxy.restore()
        assert_stays(lambda: states(site) == {"running": 1}, seconds=5)
    wait_for_states(site, succeeded=1)
    assert not any(DIED in worker.logs() for worker in fleet)


@pytest.mark.deployment(tasks=HASTY)
def test_long_silence_is_death_and_a_late_ending_still_counts(site):
    worker, watcher = (
        site.start_worker(pool="threads", **on_another_host(site)),
        start_watcher(site),
    )
    with site.hold("work") as gate:
        send(site, "plain", "x")
        gate.wait_for_arrival()
        os.kill(worker.pid, signal.SIGSTOP)
        watcher.wait_for_log(DIED)
        wait_for_states(site, failed=1)
        os.kill(worker.pid, signal.SIGCONT)
    wait_for_states(site, succeeded=1)


def test_pool_processes_that_outlive_their_worker_keep_it_alive(site):
    worker = site.start_worker(tasks=[tasks, "tests.integration.tracking.orphans"])
    watcher = start_watcher(site)
    with site.hold("work") as gate:
        [task_id] = send(site, "plain", "x")
        [child] = gate.wait_for_arrival()
        os.kill(worker.pid, signal.SIGKILL)
        assert_stays(lambda: psutil.pid_exists(child) and DIED not in watcher.logs(), seconds=3)
    site.client.wait_for_state(task_id, "SUCCESS")
    worker.kill()
    wait_for_states(site, succeeded=1)


@pytest.mark.parametrize("name", ["plain", "late"])
def test_a_worker_accounts_for_a_claim_that_the_database_has_forgotten(site, name):
    site.start_worker()
    with site.hold("work") as gate:
        send(site, name, "x")
        gate.wait_for_arrival()
        site.database.execute(f"UPDATE {TABLE} SET state = 'queued', claim = NULL, worker = 0")
    wait_for_states(site, succeeded=1)
    assert started(site) == ["x"]


def test_a_worker_accounts_for_a_forgotten_ending_before_it_exits(site):
    worker = site.start_worker()
    send(site, "plain", "x")
    wait_for_states(site, succeeded=1)
    [(its_id,)] = site.database.execute("SELECT id FROM celery_safeguards_worker")
    site.database.execute(f"UPDATE {TABLE} SET state = 'running', worker = {its_id}")
    worker.stop()
    site.start_worker()
    wait_for_states(site, succeeded=1)
    assert started(site) == ["x"]


@pytest.mark.deployment(tasks=HASTY)
def test_a_claim_that_arrives_after_its_workers_death_is_seen_to(site):
    doomed = site.start_worker()
    with site.hold("work") as gate:
        send(site, "plain", "x")
        gate.wait_for_arrival()
        [(its_id,)] = site.database.execute("SELECT id FROM celery_safeguards_worker")
        doomed.kill()
    site.start_worker()
    wait_for_states(site, failed=1)
    site.database.execute(f"UPDATE {TABLE} SET state = 'running', worker = {its_id}")
    wait_for_states(site, failed=1, timeout=15)


@pytest.mark.deployment(proxied=["database"])
@pytest.mark.parametrize("options", [{}, {"ack_emulation": False}], ids=str)
def test_what_a_worker_ran_in_an_outage_and_never_recorded_does_not_run_again(site, options):
    worker = site.start_worker(celery={"broker_transport_options": options})
    with site.hold("work") as gate:
        ids = send(site, "plain", "a", "b", "c")
        gate.wait_for_arrival()
        wait_until_held(site, 2)
        site.database.proxy.refuse()
    site.client.wait_for_state(ids[-1], "SUCCESS")
    worker.kill()
    site.database.proxy.restore()
    site.start_worker()
    wait_for_states(site, succeeded=1)
    assert started(site) == ["a", "b", "c"]


@pytest.mark.corner
@pytest.mark.deployment(proxied=["broker"], backend=None)
def test_tasks_that_run_through_a_reconnect_are_seen_to_end(site):
    send(site, "quiet", "long")
    send(site, "late", *range(400), kwargs={"gate": "open"})
    with site.hold("work"):
        worker = site.start_worker(concurrency=4)
        for count in range(2, 5):
            site.ledger.wait_for("started", site.ledger.count("started") + 10)
            site.broker.proxy.cut()
            worker.wait_for_log("Connected to", count=count)
    wait_for_states(site, succeeded=401)
    assert len(started(site)) == 401


@pytest.mark.corner
@pytest.mark.deployment(tasks=[tasks, slow_pipe], proxied=["broker"], backend=None)
def test_a_result_that_is_half_read_at_a_reconnect_arrives(site):
    worker = site.start_worker(concurrency=1)
    with site.hold("pipe") as gate:
        site.run(lambda: slow_pipe.long_error.delay())
        gate.wait_for_arrival()
        assert worker.ping(timeout=30)  # Its loop has come round, and has read the length.
        site.broker.proxy.cut()
        worker.wait_for_log("Connected to", count=2)
    send(site, "quiet", "next")
    wait_for_states(site, errored=1, succeeded=1)


@pytest.mark.corner
def test_a_task_that_reaches_the_pool_as_a_warm_shutdown_begins_is_seen_to_end(site):
    worker = site.start_worker(concurrency=1)
    [child] = psutil.Process(worker.process.pid).children()
    beats = "SELECT 1 FROM celery_safeguards_heartbeat"
    wait_until(lambda: site.database.execute(beats))
    child.suspend()
    send(site, "quiet", "x")
    wait_until_held(site, 1)
    worker.begin_stop()
    wait_until(lambda: not site.database.execute(beats), "its consumer to have closed")
    child.resume()
    worker.process.wait(timeout=20)
    assert (started(site), states(site)) == (["x"], {"succeeded": 1})


def test_a_task_runs_though_its_early_ack_raises(site):
    site.start_worker(pool="threads", tasks=[tasks, "tests.integration.tracking.failing_ack"])
    send(site, "quiet", "x")
    wait_for_states(site, succeeded=1, timeout=20)


def test_an_untracked_task_that_does_so_is_acked_and_does_not_delay_the_exit(site):
    """Stock Celery waits 30 seconds, and then puts the task back on its queue."""
    worker = site.start_worker("--loglevel=DEBUG", concurrency=1)
    [child] = psutil.Process(worker.process.pid).children()
    send(site, "undecorated", "first")
    wait_until(lambda: "succeeded" in worker.logs())
    assert site.client.app.control.ping(timeout=10, limit=1)
    child.suspend()
    send(site, "undecorated", "x")
    wait_until(lambda: worker.logs().count("TaskPool: Apply") == 2)
    assert site.client.app.control.ping(timeout=10, limit=1)  # By then it is in the pipe.
    worker.begin_stop()
    wait_until(lambda: "Stopping Pool" in worker.logs())
    child.resume()
    worker.process.wait(timeout=20)
    assert (started(site), entries(site)) == (["first", "x"], [])


@pytest.mark.deployment(proxied=["broker"], backend=None)
def test_a_task_that_ends_while_the_broker_is_away_stays_ended(site):
    worker = site.start_worker(tasks=[tasks, "tests.integration.tracking.reconciling_often"])
    with site.hold("work") as gate:
        send(site, "late", "x")
        gate.wait_for_arrival()
        # A claim that is really forgotten is taken again.
        site.database.execute(f"UPDATE {TABLE} SET state = 'queued', claim = NULL, worker = 0")
        wait_for_states(site, running=1)
        site.broker.proxy.refuse()
        worker.wait_for_log("Connection to broker lost")
    wait_for_states(site, succeeded=1)
    assert_stays(lambda: states(site) == {"succeeded": 1}, seconds=1)


@pytest.mark.deployment(proxied=["database"])
def test_a_failover_casts_no_doubt_on_a_task_that_started_after_it(site):
    doomed = site.start_worker(tasks=[tasks, "tests.integration.tracking.pruning_once"])
    table, execute = "celery_safeguards_observation", site.database.execute
    start = f"SELECT at FROM {table} WHERE kind = 'start'"
    before = wait_until(lambda: execute(start))
    execute(f"UPDATE {table} SET amount = 1 WHERE kind = 'start'")  # That was another server.
    site.database.proxy.cut()
    wait_until(lambda: execute(start) != before, "the failover to be noticed")
    with site.hold("work") as gate:
        send(site, "late", "x")
        gate.wait_for_arrival()
        doomed.kill()
    execute(f"UPDATE celery_safeguards_worker SET seen_at = {before[0][0]}")
    site.start_worker(pool="solo")
    wait_for_states(site, succeeded=1)
    assert started(site) == ["x", "x"]


@pytest.mark.deployment(broker="rabbitmq")
def test_a_large_task_restarts_from_the_copy_that_came_too_early(site):
    doomed = site.start_worker(**on_another_host(site))
    with site.hold("work") as gate:
        site.run(lambda: tasks.large.delay("x" * 300_000))
        gate.wait_for_arrival()
        other = site.start_worker()
        wait_for_signs_of_life(site, 2)
        doomed.kill()
    wait_for_states(site, succeeded=1)
    assert "another copy" in other.logs()


def test_the_failure_of_a_try_that_was_requeued_does_not_stand(site):
    doomed = site.start_worker()
    with site.hold("work") as gate:
        site.run(lambda: tasks.overruns_once.delay())
        gate.wait_for_arrival()
        doomed.kill()
    site.start_worker()
    wait_for_states(site, succeeded=1)


def test_a_slow_errback_holds_up_no_restart_and_is_called_once(site):
    doomed = site.start_worker(concurrency=2)
    with site.hold("alarm") as alarm:
        with site.hold("work") as gate:
            site.run(lambda: tasks.plain.apply_async(["x"], link_error=tasks.slow_alarm.s()))
            send(site, "late", "late")
            gate.wait_for_arrival(2)
            doomed.kill()
        site.start_worker(pool="solo")
        alarm.wait_for_arrival()
        wait_for_states(site, succeeded=1, running=1)
        leased_at = f"SELECT aged_from FROM {TABLE} WHERE state = 'running'"
        before = site.database.execute(leased_at)
        wait_until(lambda: site.database.execute(leased_at) > before, "the lease to be renewed")
    wait_for_states(site, succeeded=1, failed=1)
    assert site.ledger.count("alarm") == 1


@pytest.mark.corner
@pytest.mark.deployment(broker="rabbitmq", proxied=["broker"], backend=None)
def test_only_the_loop_reads_the_connection_after_a_reconnect(site):
    probed = [tasks, "tests.integration.tracking.noting_prefetch"]
    worker = site.start_worker(pool="threads", concurrency=2, tasks=probed)
    with site.hold("work") as gate:
        send(site, "quiet", "long")
        gate.wait_for_arrival()
        site.broker.proxy.cut()
        worker.wait_for_log("Connected to", count=2)
        site.ledger.wait_for("prefetch", value=4)
        send(site, "quiet", "next", kwargs={"gate": "open"})
        site.ledger.wait_for("prefetch", 2, value=8)
    assert set(site.ledger.values("prefetch", "thread")) == {"MainThread"}


@pytest.mark.deployment(proxied=["database"], backend=None)
@pytest.mark.parametrize("first_try", ["claimed", "never claimed"])
def test_a_try_whose_retry_arrives_is_no_failure(site, first_try):
    """Its worker dies after it has sent the retry, and before it can write anything."""
    doomed = site.start_worker(pool="threads")
    wait_until_observed(site, "served")
    if first_try == "never claimed":
        site.database.proxy.refuse()
    direct = site.start_producer(database_settings={"PORT": site.database.server.port})
    with site.hold("work") as gate:
        send(site, "moves_on", "x", producer=direct)
        gate.wait_for_arrival()
        site.database.proxy.refuse()
    wait_until(lambda: entries(site, "later") and not site.broker.redis.client().hlen("unacked"))
    doomed.kill()
    site.database.proxy.restore()
    if first_try == "claimed":
        start_watcher(site)
        wait_for_states(site, failed=1)
    site.start_worker(pool="solo", queues=["later", "celery"])
    wait_for_states(site, succeeded=1)
    assert started(site) == ["x"]
    assert site.ledger.count("given up") == (first_try == "claimed")


def test_a_worker_can_write_its_record_once_its_pool_has_stopped(site):
    site.start_worker(tasks=[tasks, "tests.integration.tracking.late_beat"]).stop()
    assert site.ledger.count("beat")


@pytest.mark.deployment(aliases=["shop"])
def test_a_retry_has_its_row_beside_the_last_trys_and_so_is_revoked_with_it(site):
    def call():
        with transaction.atomic("shop"):
            return tasks.moves_on.delay("x").id

    site.start_worker(pool="solo")
    with site.hold("work") as gate:
        site.run(call)
        gate.wait_for_arrival()
        site.database.execute(f"UPDATE {TABLE} SET is_revoked = TRUE", "shop")
    is_marked = f"SELECT 1 FROM {TABLE} WHERE state = 'queued' AND is_revoked"
    wait_until(lambda: site.database.execute(is_marked, "shop"))
    assert states(site) == {}


@pytest.mark.deployment(proxied=["database"])
def test_a_retry_from_an_outage_gets_its_row_though_its_pool_process_dies(site):
    worker = site.start_worker()
    [child] = psutil.Process(worker.process.pid).children()
    with site.hold("work") as gate:
        send(site, "moves_on", "x")
        gate.wait_for_arrival()
        site.database.proxy.refuse()
    site.client.send_task("tracking.undecorated", "next")
    site.ledger.wait_for("finished", 2)
    child.kill()
    site.database.proxy.restore()
    wait_for_states(site, queued=1, timeout=15)


@pytest.mark.parametrize("options", [{"ack_emulation": False}, {"unacked_key": "its own"}], ids=str)
def test_what_a_dead_worker_held_runs_though_no_other_can_see_it_in_redis(site, options):
    doomed = site.start_worker(celery={"broker_transport_options": options})
    with site.hold("work") as gate:
        send(site, "late", "busy")
        gate.wait_for_arrival()
        send(site, "quiet", 1, 2, 3)
        wait_until_held(site, 3)
        site.start_worker(pool="solo")
        doomed.kill()
    wait_for_states(site, succeeded=4)
