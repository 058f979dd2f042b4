"""Results behave as in stock Celery."""

import pytest
from celery import group
from celery.result import GroupResult, ResultSet

from tests.integration.commit.helpers import commit_call
from tests.integration.stock import tasks
from tests.integration.stock.helpers import beside_stock
from tests.project import app
from tests.project.config import config
from tests.support.gates import Gate
from tests.support.ledger import Ledger

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks])]


@beside_stock
def test_sets_of_results_and_progress(deploy, plugin):
    site = deploy(plugin=plugin)
    site.start_worker(pool="solo")

    @site.run
    def ids():
        result = group(tasks.double.s(1), tasks.job.s(4)).delay()
        result.save()
        result.get(timeout=20)
        return result.id, [member.id for member in result.results]

    @site.start_producer().run
    def _():
        assert GroupResult.restore(ids[0], app=app).get(timeout=10) == [2, 4]
        assert ResultSet(list(map(app.AsyncResult, ids[1]))).get(timeout=10) == [2, 4]

        app.backend.store_result("quick", "quick's", "SUCCESS")
        results = ResultSet([app.AsyncResult("slow")])
        results.add(app.AsyncResult("quick"))
        values = results.get(
            timeout=10, on_interval=lambda: app.backend.store_result("slow", "slow's", "SUCCESS")
        )
        assert values == ["slow's", "quick's"]

    def states_seen(in_transaction):
        seen, ledger = [], Ledger(config.directory / "ledger")
        gate, earlier = Gate(config.directory, "progress").hold(), ledger.count("progressed")
        result = commit_call(tasks.progress) if in_transaction else tasks.progress.delay()
        ledger.wait_for("progressed", earlier + 1)
        result.get(
            on_message=lambda meta: seen.append((meta["task_id"], meta["status"])),
            on_interval=gate.release,
            timeout=20,
        )
        return [state for task_id, state in seen if task_id == result.id]

    for in_transaction in (False, True):
        assert site.run(states_seen, in_transaction) == ["PROGRESS", "SUCCESS"]
