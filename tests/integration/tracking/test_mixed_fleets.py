"""Stock workers, and those of release 0.1 as git has it, beside ours."""

import pytest
from django.db import transaction

from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import (
    HASTY,
    TABLE,
    drain,
    entries,
    redeliver,
    send,
    started,
    states,
    wait_until_observed,
)
from tests.project.probes import die
from tests.support.environment import ROOT
from tests.support.producer import ProducerDied
from tests.support.releases import extract_release_0_1
from tests.support.waiting import assert_stays, wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], safeguards={"RELAY_AFTER": 1})


@pytest.fixture(scope="session")
def old(tmp_path_factory):
    """The options of a process of release 0.1."""
    folder = tmp_path_factory.mktemp("release")
    extract_release_0_1(folder)
    return {"env": {"PYTHONPATH": f"{folder}:{ROOT}"}}


def wait_until_none_is_open(site):
    wait_until(lambda: states(site).keys() <= {"succeeded"}, show=lambda: states(site))


def crash_after_commit(value):
    with transaction.atomic():
        transaction.on_commit(die)
        tasks.scoped.delay(value)


@pytest.mark.parametrize("database", ["postgres", "mysql", "sqlite"])
def test_the_deploy_from_release_0_1_runs_each_task_once(site, old, database):
    site.manage("migrate", "celery_safeguards", "0001")
    producers = {"old": site.start_producer(**old), "new": site.producer}
    assert not producers["old"].run(
        lambda: hasattr(__import__("celery_safeguards.models").models, "Worker")
    )
    workers = [site.start_worker(pool="solo", **old), site.start_worker(pool="solo")]
    expected = []

    def send_from_both(stage):
        for release, producer in producers.items():
            for name in ("quiet", "scoped", "single", "late"):
                values = [f"{stage}-{release}-{name}-{n}" for n in range(3)]
                send(site, name, *values, producer=producer)
                expected.extend(values)
        site.ledger.wait_for("finished", len(expected))

    send_from_both("before")
    site.manage("migrate")
    send_from_both("after")
    assert len(set(site.ledger.values("started", "process"))) == 2
    wait_until_observed(site, "shared")
    workers[0].stop()
    for release, producer in producers.items():
        with pytest.raises(ProducerDied):
            producer.run(crash_after_commit, release)
    site.ledger.wait_for("finished", len(expected) + 2)
    wait_until_none_is_open(site)
    assert sorted(started(site)) == sorted([*expected, *producers])
    assert not site.ledger.count("given up")
    assert site.manage("safeguards", "status", "--check").returncode == 0
    assert "Traceback" not in workers[0].logs() + workers[1].logs()


@pytest.mark.parametrize("first", ["old", "new"])
def test_a_once_task_starts_once_between_the_two_releases(site, old, first):
    """It is sent by the release that does not get the first copy."""
    options = {"old": old, "new": {}}
    second = "new" if first == "old" else "old"
    for release in options:
        site.start_worker(pool="solo", queues=[release], **options[release])
    wait_until(lambda: len(site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat")) == 2)
    send(site, "single", "x", producer=site.start_producer(**options[second]))
    [entry] = entries(site)
    for copy, release in enumerate([first, second], 1):
        header = entry["headers"]["safeguards"]
        entry["headers"]["safeguards"] = f'{header[:-1]},"copy":{copy}}}'
        redeliver(site, entry, release)
        drain(site, release)
    assert started(site) == ["x"]


def test_what_release_0_1_has_parked_runs_once_on_ours(site, old):
    ignorant = site.start_worker(pool="solo", tasks=[], **old)
    send(site, "quiet", "x")
    ignorant.wait_for_log("Keeping")
    site.start_worker(pool="solo")
    site.ledger.wait_for("finished")
    wait_until_none_is_open(site)
    assert started(site) == ["x"] and not site.ledger.count("given up")


@pytest.mark.deployment(backend=None)
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_what_a_stock_worker_takes_is_handed_off_and_no_fault_brings_it_back(site, broker):
    ours = site.start_worker()
    wait_until_observed(site, "served")
    site.start_worker(plugin=False, pool="threads", concurrency=4)
    for value in range(20):
        send(site, "quiet", value)
    site.ledger.wait_for("finished", 20)
    assert len(set(site.ledger.values("started", "process"))) == 2
    wait_until(lambda: not site.database.execute(f"SELECT 1 FROM {TABLE} WHERE state = 'running'"))
    ours.kill()
    if broker == "redis":
        site.broker.redis.client().delete("celery_safeguards.data")  # As after a failover.
    ours.start()
    wait_until_none_is_open(site)
    assert_stays(lambda: sorted(started(site)) == list(range(20)), seconds=1)
    assert not site.ledger.count("given up")


def test_a_stock_worker_that_has_left_is_known_by_its_results(site):
    stock = site.start_worker(plugin=False, pool="solo")
    ids = send(site, "plain", 1) + send(site, "quiet", 2)
    site.ledger.wait_for("finished", 2)
    site.client.wait_for_state(ids[0], "SUCCESS")
    stock.stop()
    site.start_worker(pool="solo")
    wait_until(lambda: not states(site))
    assert started(site) == [1, 2] and not site.ledger.count("given up")


@pytest.mark.parametrize("outlasts_grace", [False, True])
def test_an_old_worker_that_drains_unseen_leaves_no_alarm(site, outlasts_grace):
    stock = site.start_worker(plugin=False)
    with site.hold("work") as gate:
        send(site, "plain", "long")
        gate.wait_for_arrival()
        stock.begin_stop()
        wait_until(lambda: not stock.ping(timeout=0.5))
        site.start_worker(pool="solo", tasks=HASTY if outlasts_grace else [tasks])
        if outlasts_grace:
            site.ledger.wait_for("given up")
        else:
            wait_until_observed(site, "served")
            assert_stays(lambda: states(site) == {"queued": 1}, seconds=5)
    wait_until(lambda: not states(site))
    assert (started(site), site.ledger.count("given up")) == (["long"], outlasts_grace)


def test_a_test_that_may_not_use_the_database_writes_no_row(site):
    site.manage("test", "tests.integration.tracking.simple_case", "--noinput")
    assert (site.client.queue_length(), states(site)) == (1, {})
