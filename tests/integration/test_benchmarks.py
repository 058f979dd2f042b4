import json
import subprocess
import sys

import pytest

from tests.support.environment import ROOT

pytestmark = [pytest.mark.postgres, pytest.mark.redis]


def tables_of_quick_run(directory, *cases):
    path = directory / "figures.json"
    options = ["--quick", "--no-rivals", f"--json={path}"]
    run = subprocess.run(
        [sys.executable, "-m", "tools.benchmarks", *cases, *options],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return json.loads(path.read_text())["tables"]


def test_a_quick_run_measures_us_and_stock(tmp_path):
    tables = tables_of_quick_run(tmp_path, "bulk", "relay", "worker")

    rounds = {
        (table["case"], label): len(values)
        for table in tables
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


def test_only_the_contenders_own_statements_are_counted(tmp_path):
    tables = tables_of_quick_run(tmp_path, "queues-cost")

    [statements] = [each["samples"] for each in tables if each["title"].startswith("Statements")]
    assert statements["stock"] == [3]  # BEGIN, UPDATE and COMMIT.
    assert statements["safeguards"][0] >= 5  # With an INSERT and a claim at least.
