import json
import subprocess
import sys

import pytest

from tests.support.environment import ROOT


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
