"""While a scope is paused its tasks wait in the table, and lose nothing."""

import pytest
from celery import chain, chord
from django.db import connection, transaction
from kombu import Queue
from kombu.common import Broadcast

from celery_safeguards import pause, pending, resume, revoke
from celery_safeguards.db import pauses
from tests.integration.pausing import small_window, tasks
from tests.integration.pausing.tasks import send, send_for
from tests.integration.tracking.helpers import TABLE, drain, states, wait_for_states
from tests.project.probes import pause_at
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


def sent(site):
    return site.ledger.values("sent")


def wait_until_sorted(site, count):
    """Until this many rows are known to wait for some scope."""
    held = f"SELECT COUNT(*) FROM {TABLE} WHERE state = 'paused' AND worker > 0"
    wait_until(lambda: site.database.execute(held) == [(count,)], f"{count} paused rows")


@pytest.mark.parametrize(
    ("database", "broker"), [("postgres", "redis"), ("mysql", "rabbitmq"), ("sqlite", "redis")]
)
def test_tasks_wait_for_the_resume_and_then_run_in_order(site, database, broker):
    @site.run
    def first():
        with transaction.atomic():
            ids = [send.delay(1, f"queued {n}").id for n in range(3)]
        send.delay(2, "elsewhere")
        with transaction.atomic():
            pause("campaign:1")
        with transaction.atomic():
            pause("campaign:2")
            resume("campaign:1")
            transaction.set_rollback(True)
        return ids[0]

    site.start_worker()
    wait_for_states(site, paused=3, succeeded=1)
    site.run(lambda: send.delay(1, "later"))
    wait_for_states(site, paused=4, succeeded=1)
    site.run(lambda: tasks.untracked.delay(1, "untracked"))
    wait_until_sorted(site, 5)

    assert sent(site) == ["elsewhere"]
    assert site.client.state(first) == "PENDING" and site.client.queue_length("celery") == 0
    assert site.run(lambda: (pending("campaign:1"), pending("campaign:2"))) == (5, 0)

    site.run(lambda: resume("campaign:1"))
    wait_for_states(site, succeeded=6)
    assert sent(site)[1:] == ["queued 0", "queued 1", "queued 2", "later", "untracked"]
    assert site.run(lambda: pending("campaign:1")) == 0


def test_prefetched_retried_and_mapped_tasks_wait_with_their_workflows(site):
    site.start_worker()
    with site.hold("retry") as gate:
        site.run(lambda: tasks.retries.delay(1))
        gate.wait_for_arrival()

        @site.run
        def ids():
            steps = chain(send.si(1, "prefetched"), tasks.other.si("next step")).delay()
            members = chord([send.si(1, "member")], tasks.other.si("body")).delay()
            mapped = send.starmap([(2, "item"), (1, "paused item")]).delay()
            expiring = send.apply_async([1, "expired"], expires=3600)
            return steps, members, mapped, expiring

        wait_until(lambda: site.client.queue_length("celery") <= 1)
        site.run(lambda: pause("campaign:1"))
    wait_until_sorted(site, 5)
    assert sent(site) == [] and site.ledger.values("tried") == [0]
    assert {site.client.state(each) for each in ids} == {"PENDING"}

    site.database.execute(
        f"UPDATE {TABLE} SET envelope = regexp_replace(envelope, '\"expires\":[0-9.]+', "
        f"'\"expires\":1') WHERE task_id = '{ids[3]}'"
    )
    site.run(lambda: resume("campaign:1"))
    for each in ids[:3]:
        site.client.wait_for_state(each, "SUCCESS")
    site.client.wait_for_state(ids[3], "REVOKED")
    site.ledger.wait_for("tried", 2)
    assert sorted(sent(site)) == [
        "body",
        "item",
        "member",
        "next step",
        "paused item",
        "prefetched",
    ]


def test_a_task_waits_for_each_of_its_scopes_unless_it_is_revoked(site):
    worker = site.start_worker()

    @site.run
    def doomed():
        pause("campaign:1", "tenant:a", "tenant:b")
        send_for.delay("a", 1, "both")
        send_for.delay("c", 1, "one")
        return send_for.delay("b", 1, "revoked")

    wait_until_sorted(site, 3)
    site.run(lambda: revoke("tenant:b"))
    site.client.wait_for_state(doomed, "REVOKED")
    site.run(lambda: send_for.delay("b", 2, "after the cutoff"))
    wait_until_sorted(site, 3)

    site.run(lambda: resume("campaign:1"))
    wait_for_states(site, paused=2, succeeded=1, revoked=1)
    wait_until_sorted(site, 2)
    site.run(lambda: resume("tenant:a", "tenant:b"))
    wait_for_states(site, succeeded=3, revoked=1)
    assert sent(site)[0] == "one" and sorted(sent(site)[1:]) == ["after the cutoff", "both"]
    assert worker.logs().count("waits for a resume") == 4


@pytest.mark.parametrize("ending", ["SUCCESS", "REVOKED"])
def test_a_resume_or_a_cutoff_between_the_check_and_the_write_is_not_missed(deploy, ending):
    site = deploy(tasks=[tasks, "tests.integration.pausing.slow_write"])
    site.start_worker(concurrency=2)
    site.run(lambda: (pause("campaign:1", "campaign:2"), send.delay(2, "keeps the thread busy")))
    first = site.run(lambda: send.delay(1, "first"))
    wait_until_sorted(site, 2)
    with site.hold("suspending") as gate:
        late = site.run(lambda: send.delay(1, "late"))
        gate.wait_for_arrival()
        site.run(resume if ending == "SUCCESS" else revoke, "campaign:1")
        site.client.wait_for_state(first, ending)
    site.client.wait_for_state(late, ending)


@pytest.mark.corner
@pytest.mark.deployment(celery={"accept_content": ["json", "pickle"], "result_expires": 2})
def test_a_pause_outlasts_a_chords_count_and_keeps_a_message_as_it_came(site):
    site.start_worker()

    @site.run
    def _():
        pause("campaign:1", "campaign:3")
        chord([send.si(2, "free"), send.si(1, "member")], tasks.other.si("body")).delay()
        tasks.untracked.apply_async([1, (1, 2)], serializer="pickle", kwargsrepr="")
        send.starmap([(3, "doomed item"), (2, "item")]).delay()

    wait_until_sorted(site, 3)
    site.run(lambda: revoke("campaign:3", forever=True))
    site.ledger.wait_for("sent", 2)
    with site.broker.redis.client() as redis:
        redis.set("clock", 1, ex=3)
        wait_until(lambda: not redis.exists("clock"), "longer than result_expires")
    site.run(lambda: resume("campaign:1"))
    site.ledger.wait_for("sent", 5)
    assert sent(site)[:2] == ["free", "item"]
    assert sorted(sent(site)[2:]) == ["body", "member", "tuple"]


@pytest.mark.deployment(proxied=["broker"])
def test_a_resume_does_not_wait_for_a_worker_that_is_cut_off_from_the_broker(site):
    direct = {"celery": site.broker.settings(direct=True)}
    site.start_worker(pool="solo", tasks=[tasks, "tests.integration.tracking.first_in_rank"])
    site.start_worker(pool="solo", **direct)
    site.run(lambda: (pause("campaign:1"), send.delay(1, "resumed").id))
    wait_until_sorted(site, 1)
    site.broker.proxy.refuse()
    wait_until(lambda: len(site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat")) == 1)
    site.run(lambda: resume("campaign:1"))
    site.ledger.wait_for("sent")


def broadcasting():
    return {"task_queues": [Queue("celery"), Broadcast("everyone")]}


@pytest.mark.deployment(celery=broadcasting())
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_broadcast_is_not_paused(site, broker):
    worker = site.start_worker(queues=["celery", "everyone"], celery=broadcasting())
    wait_until(worker.ping)
    site.run(lambda: (pause("campaign:1"), send.apply_async([1, "news"], queue="everyone")))
    site.ledger.wait_for("sent")


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
def test_the_last_transaction_to_commit_wins(site, level):
    def slowly(change, level):
        with transaction.atomic():
            connection.cursor().execute(f"SET TRANSACTION ISOLATION LEVEL {level}")
            change("campaign:1")
            revoke("campaign:2")
            pause_at("commit")

    def is_paused():
        return bool(pauses.paused(connection, send.app.main, ["campaign:1"]))

    other = site.start_producer()
    for last, first in [(pause, resume), (resume, pause)]:
        with site.hold("commit") as gate:
            other.begin(slowly, last, level)
            gate.wait_for_arrival()
            site.run(first, "campaign:1")
            assert site.run(is_paused) == (first is pause)
        other.result()
        assert site.run(is_paused) == (last is pause)


@pytest.mark.deployment(tasks=[tasks, small_window])
def test_a_large_resume_leaves_room_for_other_work_and_for_a_small_one(site):
    site.start_worker("--prefetch-multiplier=1")
    site.run(lambda: pause("campaign:1", "campaign:2"))
    site.run(lambda: [send.delay(1, n) for n in range(80)] + [send.delay(2, "small")])
    wait_until_sorted(site, 81)
    with site.hold("send") as gate:
        site.run(lambda: resume("campaign:1"))
        gate.wait_for_arrival()
        site.run(lambda: (tasks.other.delay("other"), resume("campaign:2")))
        unsent = f"SELECT 1 FROM {TABLE} WHERE marks LIKE '%campaign:2%' AND state <> 'queued'"
        wait_until(lambda: not site.database.execute(unsent), "the small resume")
    site.ledger.wait_for("sent", 82)
    assert {"other", "small"} <= set(sent(site)[: 2 * small_window.WINDOW])
    assert [name for name in sent(site) if isinstance(name, int)] == list(range(80))


@pytest.mark.deployment(safeguards={"REQUEUE_DELAY": 0.2, "MAX_REQUEUES": 0})
def test_a_paused_task_spends_no_patience(site):
    old = site.start_worker(release="old")
    site.run(lambda: (pause("campaign:1"), tasks.novel.delay(1)))
    wait_until_sorted(site, 1)
    old.kill()
    site.start_worker()
    site.run(lambda: resume("campaign:1"))
    wait_for_states(site, succeeded=1)


def test_a_task_that_another_app_sent_stays_paused(site):
    other = site.start_producer(safeguards={"NAMESPACE": "web"})
    other.run(lambda: send.delay(1, "from the web"))
    wait_for_states(site, queued=1)
    site.run(lambda: pause("campaign:1"))
    site.start_worker()
    wait_until(lambda: site.run(pending, "campaign:1") == 1 and states(site) == {"paused": 1})


def test_a_worker_with_no_bootstep_pauses_too(site):
    site.start_worker(bootstep=False)
    site.run(lambda: (pause("campaign:1"), send.delay(1, "waits")))
    drain(site)
    assert states(site)["paused"] == 1 and sent(site) == []
    site.start_worker(queues=["another"])
    site.run(lambda: resume("campaign:1"))
    site.ledger.wait_for("sent")
