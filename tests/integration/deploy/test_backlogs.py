"""Messages that wait for a worker of another release: unreadable ones, and very many."""

import time

import pytest
from django.db import transaction

from tests.integration.deploy import priced, tasks
from tests.integration.deploy.helpers import (
    PATIENT,
    assert_each_novelty_runs_once,
    rows,
    run_known_task,
    send_novelties,
    wait_for_rows,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks, priced])


@pytest.mark.deployment(safeguards=PATIENT, celery={"accept_content": ["json", "pickle"]})
@pytest.mark.parametrize(("broker", "accepted"), [("redis", ["json", "pickle"]), ("rabbitmq", [])])
def test_a_body_that_only_the_new_release_can_decode_runs_there(site, broker, accepted):
    site.start_worker(release="old", pool="solo", celery={"accept_content": accepted or ["json"]})

    @site.run
    def _():
        with transaction.atomic():
            for cents, serializer in enumerate(["json", "pickle"] * 2):
                priced.charge.apply_async([priced.Price(cents)], serializer=serializer)

    resting = "SELECT COUNT(*) FROM celery_safeguards_message WHERE marks LIKE '%%patient_since%%'"
    wait_until(lambda: site.database.execute(resting) == [(4,)] and rows(site) == {"parked": 4})
    site.start_worker(pool="solo")
    site.ledger.wait_for("charged", 4, timeout=60)
    wait_for_rows(site)
    assert sorted(site.ledger.values("charged")) == [0, 1, 2, 3]


def left_in_table(site):
    """Rows that are due much later than REQUEUE_DELAY."""
    later = "due_at > (EXTRACT(EPOCH FROM now()) + 60) * 1e6"
    statement = f"SELECT COUNT(*) FROM celery_safeguards_message WHERE {later}"
    return site.database.execute(statement)[0][0]


@pytest.mark.deployment(safeguards={"REQUEUE_DELAY": 0.5, "MAX_REQUEUES": 1000})
def test_a_backlog_stays_in_the_table_until_even_a_worker_with_no_heartbeat_takes_it(site):
    site.start_worker(release="old", pool="solo")
    send_novelties(site, 30)
    wait_until(lambda: left_in_table(site) >= 5)
    run_known_task(site)
    site.start_worker(pool="solo", bootstep=False)
    assert_each_novelty_runs_once(site, 30)


@pytest.mark.deployment(safeguards={"REQUEUE_DELAY": 0.3, "MAX_REQUEUES": 5})
def test_a_backlog_that_stays_in_the_table_fails_when_its_patience_ends(site):
    site.start_worker(release="old", pool="solo")
    began = time.time()
    send_novelties(site, 150)
    failures = site.ledger.wait_for("task_unknown", 150, timeout=60)
    wait_for_rows(site, failed=150)
    assert min(each.time for each in failures) - began >= 0.3 * 5
    assert site.ledger.count("parked") < 150 * 4
