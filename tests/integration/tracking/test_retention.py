"""Workers prune ended rows."""

import pytest

from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import TABLE, send, wait_for_states
from tests.support.operations import safeguards, store
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])

DAY = 86_400 * 10**6
HISTORY = "celery_safeguards_history"


def grow_older(site, days):
    shift = f"aged_from = aged_from - {days * DAY}, ended_at = ended_at - {days * DAY}"
    site.database.execute(f"UPDATE {TABLE} SET {shift} WHERE ended_at IS NOT NULL")


@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_each_kind_of_row_stays_for_its_time(site, database):
    @site.run
    def _():
        safeguards("pause", "a")
        safeguards("discard", store(), "--no-input")

    site.database.execute(f"UPDATE {HISTORY} SET made_at = made_at - {40 * DAY}")
    site.start_worker(pool="solo", safeguards={"MAX_REQUEUES": 0})
    wait_until(lambda: list(site.database.execute(f"SELECT action FROM {HISTORY}")) == [("pause",)])
    for name in ("plain", "single", "breaks"):
        send(site, name, 1)
    site.client.send_task("unknown")
    wait_for_states(site, succeeded=2, errored=1, failed=1)
    grow_older(site, 2)
    wait_for_states(site, succeeded=1, errored=1, failed=1)
    assert ("tracking.single",) in list(site.database.execute(f"SELECT task FROM {TABLE}"))
    grow_older(site, 6)
    wait_for_states(site, failed=1)


def test_under_the_cap_errored_rows_go_last_and_once_records_stay(site):
    send(site, "single", 1)
    send(site, "breaks", *range(4))
    send(site, "plain", *range(6))
    first = site.start_worker(pool="solo")
    wait_for_states(site, succeeded=7, errored=4)
    first.kill()
    for cap, expected in {
        6: {"succeeded": 3, "errored": 4},
        2: {"succeeded": 1, "errored": 2},
    }.items():
        # Rows that ended in one batch have one time, and would go together.
        site.database.execute(f"UPDATE {TABLE} SET aged_from = aged_from - id % 100000")
        worker = site.start_worker(
            pool="solo", tasks=["tests.integration.tracking.capped"], env={"CAP": str(cap)}
        )
        wait_for_states(site, **expected)
        worker.kill()
    wait_until(lambda: ("tracking.single",) in site.database.execute(f"SELECT task FROM {TABLE}"))
