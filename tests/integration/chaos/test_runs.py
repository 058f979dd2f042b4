"""Short, seeded chaos runs. `make chaos` is the long one."""

import pytest

from tools.chaos.options import Options
from tools.chaos.run import run
from tools.chaos.verdict import Count, Violation

pytestmark = [pytest.mark.postgres, pytest.mark.timeout(600)]


@pytest.mark.parametrize(
    ("broker", "mode", "only", "faults"),
    [
        pytest.param(
            "redis",
            "safeguards",
            ("mid-task", "freeze", "flush", "switch over"),
            6,
            marks=pytest.mark.redis,
        ),
        pytest.param("rabbitmq", "once", ("mid-task", "cut"), 6, marks=pytest.mark.rabbitmq),
    ],
)
def test_faults_cause_no_violation(tmp_path, broker, mode, only, faults):
    report = run(Options(1, broker, mode, tasks=800, faults=faults, only=only, rate=60), tmp_path)

    assert report.verdict.violations == {}, f"The logs are in {tmp_path}"
    assert report.faults.total() == faults
    assert report.verdict.counts[Count.FINISHED] > 300
    assert report.verdict.counts[Count.STOPS] > 0


@pytest.mark.redis
def test_stock_celery_loses_tasks(tmp_path):
    report = run(Options(mode="stock", tasks=500, faults=2, only=("producer",), rate=100), tmp_path)

    assert {Violation.LOST, Violation.ROLLED_BACK} <= report.verdict.violations.keys()


@pytest.mark.redis
def test_no_round_of_stop_and_start_strands_a_campaign_or_outlives_its_cutoff(tmp_path):
    verdict = run(Options(rounds=60, faults=0), tmp_path).verdict

    assert verdict.violations == {}, f"The logs are in {tmp_path}"
    assert verdict.counts[Count.STOPS] == 60
    assert verdict.counts[Count.REVOKED] > 15
    assert verdict.counts[Count.ERRORED] == 0
