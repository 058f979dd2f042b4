"""The commands as processes, beside real workers, in a project with no admin."""

import json
import shlex
import signal

import pytest
from celery import chain, chord
from django.db import transaction

from tests.integration.operations import tasks
from tests.support.databases import STORED
from tests.support.deployment import CELERY, MANAGE
from tests.support.operations import column, listed, safeguards, store
from tests.support.ports import HOST, Port
from tests.support.waiting import assert_stays, wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])
QUICK_TO_FAIL = {"REQUEUE_DELAY": 0.1, "MAX_REQUEUES": 2}


def states(site):
    return [row[0] for row in site.database.execute(f"SELECT state FROM {STORED}")]


@pytest.mark.corner
def test_a_failed_task_is_found_explained_and_replayed(site):
    old = site.start_worker(release="old", safeguards=QUICK_TO_FAIL)

    @site.run
    def ids():
        tail = chain(tasks.novelty.s("top secret"), tasks.step.s()).delay()
        return tail.parent.id, tail.id

    task_id, tail_id = ids
    old.wait_for_log(f"safeguards replay {task_id}")
    shown = site.manage("safeguards", "show", task_id, "--arguments", "--no-color").stdout
    assert "its name is not registered" in shown
    assert "top secret" in shown

    site.run(lambda: safeguards("replay", task_id))
    old.wait_for_log("after 2 requeues", count=2)
    inspect = site.start_process(
        *CELERY, "inspect", "safeguards", "--json", "-t", 20, "-d", old.hostname()
    )
    assert inspect.wait() == 0, inspect.logs()
    view = json.loads(inspect.logs().splitlines()[-1])[old.hostname()]
    assert (view["enabled"], view["queues"], view["namespace"]) == (True, ["celery"], "project")
    assert view["since_start"]["parked"] == {tasks.novelty.name: 4}  # Its patience was fresh.
    assert view["since_start"]["given_up"] == {tasks.novelty.name: 2}
    assert view["settings"]["MAX_REQUEUES"] == 2
    assert "heartbeat" in view["threads"]
    assert any("Keeping" in warning for warning in view["warnings"])

    old.stop()
    site.start_worker()
    assert "Replayed 1" in site.manage("safeguards", "replay", "--task", tasks.novelty.name).stdout
    site.client.wait_for_state(task_id, "SUCCESS")
    site.client.wait_for_state(tail_id, "SUCCESS")
    wait_until(lambda: site.run(lambda: not safeguards("status", "--json").json["groups"]))
    assert site.manage("safeguards", "status", "--check").returncode == 0


def test_discarding_ends_results_chains_and_chords(site):
    site.start_worker(release="old", safeguards={"REQUEUE_DELAY": 600})

    @site.run
    def ids():
        tail = chain(tasks.novelty.s(), tasks.step.s()).delay()
        body = chord([tasks.novelty.s(), tasks.step.s()])(tasks.step.s())
        return tail.parent.id, tail.id, body.id

    wait_until(lambda: states(site) == ["parked"] * 2 and site.ledger.count("step"))
    done = site.manage("safeguards", "discard", "--task", tasks.novelty.name, input="y\n")
    assert "Discarded 2 messages" in done.stdout
    for task_id, state in zip(ids, ["REVOKED", "REVOKED", "FAILURE"], strict=True):
        site.client.wait_for_state(task_id, state)
    assert states(site) == []


@pytest.mark.deployment(proxied=["broker"], backend="sqlite")
def test_a_dedicated_relay_sends_and_stops_cleanly(site):
    site.broker.proxy.refuse()

    @site.run
    def _():
        with transaction.atomic():
            tasks.send.delay(1, "during the outage")
        store("waiting", task_id="in the way", due_in=600)
        assert "Discarded 1" in safeguards("discard", "in the way", "--no-input").out

    assert states(site) == ["waiting"]
    relay = site.start_process(*MANAGE, "safeguards", "relay", "--hostname", "lone")
    wait_until(lambda: "lone" in site.run(lambda: safeguards("status").out))
    site.broker.proxy.restore()
    wait_until(lambda: site.client.queue_length() == 1 and states(site) == [])
    assert relay.stop(signal.SIGTERM) == 0
    assert "Traceback" not in relay.logs()
    assert site.run(lambda: safeguards("status", "--json").json["relays"]) == []


@pytest.mark.corner  # Celery 5.7 ignores a second answer itself.
def test_discarding_a_failed_part_does_not_answer_its_chord_again(site):
    gate = site.hold("step")
    old = site.start_worker(release="old", safeguards=QUICK_TO_FAIL)
    site.run(lambda: chord([tasks.novelty.s(), tasks.step.s()])(tasks.step.s()))
    old.wait_for_log("Gave up")

    def answers():
        redis = site.client.app.backend.client
        return [redis.zcard(key) for key in redis.keys("celery-taskset-meta-*.j")]

    assert answers() == [1]
    site.run(lambda: safeguards("discard", "--state=failed", "--no-input"))
    assert (answers(), states(site)) == ([1], [])
    gate.release()


def test_discard_refuses_while_it_could_not_end_the_result(site):
    closed = Port()
    producer = site.start_producer(celery={"result_backend": f"redis://{HOST}:{closed.number}"})

    @producer.run
    def _():
        task_id = store("parked")
        assert "result backend" in safeguards("discard", task_id, "--no-input", fails=True).error
        assert column("owner") == {task_id: None}

    closed.release()


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_wait_is_not_fooled_by_a_task_that_is_back_on_its_queue(site, broker):
    gate = site.hold("step")
    old = site.start_worker(
        "--prefetch-multiplier=1", release="old", safeguards={"REQUEUE_DELAY": 600}
    )
    task_id = site.run(lambda: tasks.novelty.delay())
    wait_until(lambda: states(site) == ["parked"])
    timed_out = site.run(lambda: safeguards("status", "--wait", "--timeout", "0.2", fails=True))
    assert "1 message parked" in timed_out.error

    # The old worker is busy, so the requeued task sits behind these, and the table is empty.
    site.run(lambda: [tasks.step.delay() for _ in range(8)])
    gate.wait_for_arrival()
    site.run(lambda: safeguards("replay", task_id))
    wait_until(lambda: states(site) == [])
    waiting = site.start_process(*MANAGE, "safeguards", "status", "--wait")
    waiting.wait_for_log(f"able to run {tasks.novelty.name}")
    assert_stays(lambda: waiting.running, seconds=3.5)

    site.start_worker()
    gate.release()
    assert waiting.wait() == 0, waiting.logs()
    assert site.ledger.count("novelty") == 1
    assert old.running


@pytest.mark.parametrize("release", ["new", "older signature"])
def test_a_busy_queue_holds_up_the_wait_only_while_a_worker_is_outdated(site, release):
    gate = site.hold("step")
    site.start_worker("--prefetch-multiplier=1", release=release)
    site.run(lambda: [tasks.step.delay() for _ in range(8)])
    gate.wait_for_arrival()
    wait_until(lambda: site.run(lambda: safeguards("status", "--json").json["relays"]))
    ran = site.run(lambda: safeguards("status", "--wait", "--timeout=0", fails=release != "new"))
    assert (tasks.novelty.name in ran.error) == (release != "new")
    assert site.client.queue_length() > 0


def test_wait_fails_if_the_parked_tasks_failed(site):
    site.run(lambda: store("parked"))
    waiting = site.start_process(*MANAGE, "safeguards", "status", "--wait", "--timeout=2m")
    waiting.wait_for_log("Waiting: 1 message parked")
    site.database.execute("UPDATE celery_safeguards_message SET state = 'failed', due_at = NULL")
    assert waiting.wait() == 1
    assert "1 message failed during the wait" in waiting.logs()


def test_output_suits_a_closed_pipe_an_ascii_locale_and_a_narrow_terminal(site):
    site.run(lambda: [store(task="é", reason="x" * 1000) for _ in range(200)])
    assert len(site.run(listed)) == 100
    command = shlex.join([*MANAGE, "safeguards", "list", "--limit=0"])
    piped = site.start_process(
        "sh",
        "-c",
        f"{command} | head -n 2",
        env={"PYTHONIOENCODING": "ascii", "PYTHONUNBUFFERED": ""},
    )
    in_terminal = site.start_process(
        MANAGE[0],
        "-c",
        "import pty, sys; pty.spawn(['sh', '-c', sys.argv[1]])",
        f"{command} --no-color",
        env={"COLUMNS": "120"},
    )
    assert (piped.wait(), in_terminal.wait()) == (0, 0)
    header, row = piped.logs().splitlines()
    assert header.split()[0] == "ID"
    assert row.split()[-2:] == ["\\xe9", "x" * 1000]
    assert {len(line) for line in in_terminal.logs().splitlines()[1:]} == {120}
