"""The step's own faults, its self-test, and a worker without it."""

import json
import sys

import pytest

from tests.integration.deploy import tasks
from tests.integration.deploy.helpers import (
    PATIENT,
    run_known_task,
    wait_for_heartbeats,
    wait_for_rows,
)
from tests.support.deployment import CELERY

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks], safeguards=PATIENT)]


@pytest.mark.parametrize(("broker", "pool"), [("redis", "prefork"), ("rabbitmq", "gevent")])
def test_a_fault_of_ours_loses_no_task_and_does_not_spin(site, broker, pool):
    old = site.start_worker(release="old", pool=pool, tasks=[tasks, f"{__package__}.faults"])
    task_ids = [site.client.send_task("novelty", "a secret") for _ in range(6)]
    run_known_task(site)  # Behind more of them than the prefetch count.
    faults = site.ledger.wait_for("fault", 2 * len(task_ids) + 1)
    assert faults[-1].time - faults[0].time > 1.5
    logs = old.logs()
    assert logs.count("Unexpected RuntimeError in the consumer hook") == 1
    assert "in call_signature" in logs
    assert "a secret" not in logs

    site.start_worker()
    for task_id in task_ids:
        site.client.wait_for_state(task_id, "SUCCESS")
    assert site.ledger.count("novelty") == len(task_ids)


@pytest.mark.parametrize(
    ("broker", "bypassed"),
    [
        ("redis", []),
        ("rabbitmq", []),
        ("redis", ["Consumer.create_task_handler"]),
        ("redis", ["Channel.basic_consume"]),
    ],
)
def test_the_self_test_names_a_patch_that_does_not_take(site, broker, bypassed):
    environment = {"BYPASS": "".join(bypassed)}
    site.start_worker(pool="solo", tasks=[f"{__package__}.self_test"], env=environment)
    site.ledger.wait_for("self-test")
    assert site.ledger.values("self-test") == [bypassed]


def test_inspect_reports_a_worker_without_the_step(site):
    worker = site.start_worker(pool="solo", bootstep=False)
    command = ("inspect", "safeguards", "--json", "-t", 20, "-d", worker.hostname())
    inspect = site.start_process(*CELERY, *command)
    assert inspect.wait() == 0, inspect.logs()
    view = json.loads(inspect.logs().splitlines()[-1])[worker.hostname()]
    assert (view["enabled"], view["queues"], view["threads"]) == (False, ["celery"], [])


# From Python 3.14, a name that is imported only for type checkers needs no quotes.
ANNOTATION = "NotImported" if sys.version_info >= (3, 14) else "'NotImported'"
LAZY_TASKS = f"""
from celery import shared_task
from django.db import transaction

@shared_task(name="lazy")
@transaction.atomic
def lazy(key: {ANNOTATION}):
    pass
"""


def test_an_annotation_that_cannot_be_evaluated_does_not_stop_parking(site):
    (site.directory / "lazy_tasks.py").write_text(LAZY_TASKS)
    worker = site.start_worker(pool="solo", tasks=["lazy_tasks"])
    site.client.send_task("lazy", 1, "one too many")
    wait_for_rows(site, parked=1)
    wait_for_heartbeats(site, 1)
    assert "NameError" not in worker.logs()
