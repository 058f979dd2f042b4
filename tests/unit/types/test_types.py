"""What mypy makes of `safe_task`. pyright flags the same lines of `sample.py`."""

import shutil
import subprocess
import sys
from pathlib import Path

from celery.contrib.django.task import DjangoTask

import celery_safeguards
from celery_safeguards import SafeTask

SAMPLE = Path(__file__).with_name("sample.py")


def test_mypy_flags_the_wrong_lines_and_no_others(tmp_path):
    shutil.copy(SAMPLE, tmp_path)
    (tmp_path / "celery_safeguards").symlink_to(celery_safeguards.__path__[0])
    options = ["--config-file=", "--strict", "--follow-imports=silent", "--no-site-packages"]

    report = subprocess.run(
        [sys.executable, "-m", "mypy", *options, SAMPLE.name],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    ).stdout

    flagged = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    lines = enumerate(SAMPLE.read_text().splitlines(), 1)
    assert flagged == {number for number, line in lines if line.endswith("# wrong")}, report


def test_each_public_name_of_celerys_task_is_declared():
    public = {name for name in dir(DjangoTask) if not name.startswith("_")}
    assert public - {*dir(SafeTask), *SafeTask.__annotations__} == set()
