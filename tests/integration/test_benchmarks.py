import json
import subprocess
import sys

import pytest

from tests.support.environment import ROOT
from tools.benchmarks.queues import WrongResult, verify


@pytest.mark.postgres
@pytest.mark.redis
def test_a_quick_run_measures_us_and_stock(tmp_path):
    path = tmp_path / "figures.json"
    options = ["--quick", "--no-rivals", f"--json={path}"]

    run = subprocess.run(
        [sys.executable, "-m", "tools.benchmarks", "bulk", "relay", "worker", *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )

    assert run.returncode == 0, run.stdout + run.stderr
    rounds = {
        (table["case"], label): len(values)
        for table in json.loads(path.read_text())["tables"]
        for label, values in table["samples"].items()
    }
    assert rounds == {
        ("bulk", "stock"): 2,
        ("bulk", "safeguards"): 2,
        ("relay", "safeguards"): 2,
        ("worker", "stock"): 2,
        ("worker", "stock, again"): 2,
        ("worker", "safeguards"): 2,
        ("worker", "safeguards, scoped"): 2,
    }


def test_a_duplicate_does_not_make_up_for_a_lost_task():
    with pytest.raises(WrongResult, match="of 3 tasks, 1 are missing, and there are 1 too many"):
        verify("stock", range(3), [0, 1, 1])
