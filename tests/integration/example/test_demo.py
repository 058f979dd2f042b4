import contextlib
import re
import sys

import psutil
import pytest

from tests.support.environment import child_environment
from tests.support.process import Process
from tests.support.waiting import wait_until


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


@pytest.fixture
def demo(example, tmp_path, scratch):
    environment = {
        **child_environment(),
        "TMPDIR": str(scratch),
        # The demo must not use the servers that its user's environment names.
        "CELERY_BROKER_URL": "no-such-transport://",
        "CAMPAIGNS_DATABASE_URL": "no-such-database://",
    }
    command = [sys.executable, example / "demo.py"]
    process = Process(command, tmp_path / "demo.log", cwd=scratch, env=environment)
    process.start()
    yield process
    process.stop()


def processes_using(scratch):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("TMPDIR", "").startswith(str(scratch)):
                found.append(process.cmdline())
    return found


@pytest.mark.timeout(400)
def test_stock_celery_loses_in_each_accident_and_the_safeguards_in_none(demo, scratch):
    assert demo.wait(timeout=380) == 0, demo.logs()

    table = [re.split(r"\s{2,}", line) for line in demo.logs().split("\n\n")[1].splitlines()]
    assert table == [
        ["Accident", "Run", "Sent", "Lost", "Sent twice"],
        ["early scheduler", "stock Celery", "0", "20", "0"],
        ["early scheduler", "safeguards", "20", "0", "0"],
        ["late clean-up", "stock Celery", "0", "20", "0"],
        ["late clean-up", "safeguards", "20", "0", "0"],
        ["old workers", "stock Celery", "0", "20", "0"],
        ["old workers", "safeguards", "20", "0", "0"],
        ["killed worker", "stock Celery", "19", "1", "0"],
        ["killed worker", "safeguards", "20", "0", "0"],
    ]
    assert list(scratch.iterdir()) == []
    assert processes_using(scratch) == []


def test_an_interrupted_demo_leaves_nothing_behind(demo, scratch):
    wait_until(lambda: any("worker" in command for command in processes_using(scratch)), timeout=90)

    assert demo.stop() == 1
    assert "Traceback" not in demo.logs()
    assert list(scratch.iterdir()) == []
    wait_until(lambda: not processes_using(scratch))
