import asyncio
import re
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

import pytest
import yaml
from django.db import connections
from django.db.backends.signals import connection_created
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families

from celery_safeguards import metrics, revoke, signals
from tests.integration.operations import tasks
from tests.support.deployment import MANAGE
from tests.support.environment import ROOT
from tests.support.operations import DAY, store
from tests.support.ports import HOST, Port, is_listening
from tests.support.waiting import wait_until

MONITORED = "tests.integration.operations.monitored"
pytestmark = pytest.mark.deployment(tasks=[tasks])


@pytest.fixture
def new_port():
    with ExitStack() as cleanup:

        def new_port():
            port = Port()
            cleanup.callback(port.release)
            return port.number

        yield new_port


def get(port, path="metrics"):
    wait_until(lambda: is_listening(port))
    with build_opener(ProxyHandler({})).open(f"http://{HOST}:{port}/{path}", timeout=60) as reply:
        return reply.read().decode()


def samples(port):
    return [each for family in text_string_to_metric_families(get(port)) for each in family.samples]


def value(port, name, **labels):
    """The sum of the series with these labels, or None if there is none."""
    values = [
        sample.value
        for sample in samples(port)
        if sample.name == metrics.PREFIX + name and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


def shared_directory(site, name):
    (site.directory / name).mkdir()
    return {metrics.DIRECTORY_VARIABLE: str(site.directory / name)}


def test_every_event_is_signalled_and_counted_under_gunicorn_and_prefork(site, new_port):
    web, port = new_port(), new_port()
    site.start_process(
        *(sys.executable, "-m", "gunicorn", "--workers=2", "--max-requests=2", "--preload"),
        *(f"--bind={HOST}:{web}", "django.core.wsgi:get_wsgi_application()"),
        settings={"ROOT_URLCONF": MONITORED},
        env={**shared_directory(site, "web"), "HOME": str(site.directory)},
    )
    assert len({get(web, "send") for _ in range(5)}) > 1
    site.run(lambda: revoke("campaign:1"))
    get(web, "send")
    assert [
        value(web, name, task=tasks.send.name) for name in ("deferred_total", "sent_total")
    ] == [6, 6]

    site.run(lambda: [tasks.novelty.delay(), store("waiting", tasks.step.name, due_in=0)])
    site.client.send_task("celery_safeguards.tasks.revoke_scope", "x", kwargs={"created_before": 1})
    site.start_worker(
        "--max-tasks-per-child=2",
        concurrency=2,
        release="old",
        tasks=[tasks, MONITORED],
        safeguards={"REQUEUE_DELAY": 0.1, "MAX_REQUEUES": 2},
        env={"METRICS_PORT": str(port), **shared_directory(site, "worker")},
    )
    expected = {"skipped": 5, "parked": 2, "requeued": 2, "given_up": 1, "relayed": 1, "revoked": 1}

    def counted():
        return {name: value(port, f"{name}_total") for name in expected}

    wait_until(lambda: counted() == expected, show=counted)
    wait_until(lambda: site.ledger.values("sent") == ["from the web"] and site.ledger.count("step"))
    assert Counter(site.ledger.values("signal")) == {**expected, "deferred": 6, "sent": 6}
    assert value(port, "skipped_total", cause="revoked") == 5
    for either in (web, port):
        assert value(either, "backlog", state="failed", task=tasks.novelty.name) == 1
        assert (value(either, "backlog", state="held"), value(either, "live_relays")) == (0, 1)
        assert value(either, "problem", kind="failed") == value(either, "problem") == 1

    get(web, "pause")
    get(web, "send")
    wait_until(lambda: value(port, "suspended_total", task=tasks.send.name) == 1)
    assert value(web, "paused_scopes") == value(web, "active", state="paused") == 1
    get(web, "resume")
    assert (value(web, "paused_total"), value(web, "resumed_total")) == (1, 1)
    site.client.send_task(tasks.guarded.name)
    wait_until(lambda: value(port, "skipped_total", cause="guard") == 1)

    served = samples(web) + samples(port)
    assert {label for each in served for label in each.labels} == {
        "task",
        "queue",
        "state",
        "cause",
        "kind",
    }
    names, manual = {each.name for each in served}, (ROOT / "docs/monitoring.md").read_text()
    assert set(re.findall(rf"`({metrics.PREFIX}\w+)`", manual)) == names
    [group] = yaml.safe_load((ROOT / "docs/alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        assert set() < set(re.findall(rf"{metrics.PREFIX}\w+", rule["expr"])) <= names
    for entry in site.ledger.entries("signal"):
        [row] = re.findall(rf"^\| `{entry.value}` .*", manual, re.MULTILINE)
        assert sorted(re.findall(r"`(\w+)`", row.split("|")[3])) == entry.fields


@pytest.mark.deployment(proxied=["database"])
def test_a_relay_serves_gauges_and_says_when_it_cannot(site, new_port):
    port = new_port()
    site.run(lambda: [store(age=DAY), store(), *(store("held", f"t{n}") for n in range(600))])
    site.run(lambda: store("waiting", due_in=0))
    site.start_process(*MANAGE, "safeguards", "relay", f"--metrics-port={port}")
    wait_until(lambda: value(port, "relayed_total") == 1)
    assert value(port, "oldest_age_seconds", state="failed") == pytest.approx(DAY, abs=600)
    assert (value(port, "backlog"), value(port, "backlog", task="other")) == (602, 101)
    site.database.proxy.refuse()
    assert (value(port, "up"), value(port, "backlog"), value(port, "relayed_total")) == (0, None, 1)
    site.database.proxy.restore()
    assert value(port, "up") == 1


def test_counters_that_would_miss_the_pool_are_left_out_and_logged(site, new_port):
    port = new_port()
    worker = site.start_worker(tasks=[tasks, MONITORED], env={"METRICS_PORT": str(port)})
    assert (value(port, "revoked_total"), value(port, "up")) == (None, 1)
    worker.wait_for_log("need PROMETHEUS_MULTIPROC_DIR")


def test_invented_names_cannot_grow_the_counters_without_bound(site):
    @site.run
    def _():
        metrics.install()
        metrics.install()
        for number in range(metrics.MAX_PAIRS + 50):
            signals.sent.emit(f"task\ud800{number}", task_id="", queue="q")
        other = {"task": "other", "queue": "other"}
        assert REGISTRY.get_sample_value("celery_safeguards_sent_total", other) == 50


@pytest.mark.deployment(aliases=["other"])
@pytest.mark.parametrize("database", ["postgres", "pool"])
def test_a_scrape_connects_once_to_each_database_and_leaves_djangos_alone(site, database):
    @site.run
    def _():
        def count(connection, **_):
            made.append(connection)

        async def scrape():
            return {each.name: each.samples for each in metrics.Backlog().collect()}

        store(), store(alias="other")
        connections["other"].close()
        made, kept = [], connections["default"].connection
        connection_created.connect(count)
        backlog = asyncio.run(scrape())[f"{metrics.PREFIX}backlog"]

        assert sum(sample.value for sample in backlog) == 2
        assert sorted(each.alias for each in made) == ["default", "other"]
        wait_until(lambda: [each.connection for each in made] == [None, None])
        assert (connections["default"].connection, kept.closed) == (kept, False)
        assert connections["other"].connection is None


def test_counting_can_be_installed_before_django_is_set_up():
    code = "from celery_safeguards import metrics; metrics.install()"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
