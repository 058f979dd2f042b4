"""A project's own test run, with `ALL_TASKS="warn"`."""

import subprocess
import sys

import pytest

from tests.support.environment import child_environment

SETTINGS = """
import logging, multiprocessing, os
import celery
logging.disable()
if method := os.environ.get("START_METHOD"):
    multiprocessing.set_start_method(method, force=True)
app = celery.Celery(broker="memory://")
SECRET_KEY = "only-for-tests"
INSTALLED_APPS = ["celery_safeguards"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
CELERY_SAFEGUARDS = {"ALL_TASKS": "warn"}
"""
TESTS = """
from django.db import transaction
from django.test import TestCase
from shop import app

@transaction.atomic
def pay(fails):
    app.send_task("receipt")
    transaction.set_rollback(fails)

class Paid(TestCase):
    def test_it(self):
        pay(False)
        with transaction.atomic():
            app.send_task("thanks")

class Refused(TestCase):
    def test_it(self):
        pay(True)
"""
DJANGO = ["django", "test"]
PYTEST = ["pytest", "-p", "pytest_django.plugin"]


@pytest.mark.parametrize(
    ("command", "start_method"),
    [
        pytest.param(DJANGO, "", id="django"),
        pytest.param([*DJANGO, "--parallel=2"], "fork", id="fork"),
        pytest.param([*DJANGO, "--parallel=2"], "spawn", id="spawn"),
        pytest.param([*PYTEST, "-p", "xdist.plugin", "--numprocesses=2"], "", id="xdist"),
    ],
)
def test_it_ends_with_one_summary(command, start_method, tmp_path):
    (tmp_path / "shop.py").write_text(SETTINGS)
    (tmp_path / "test_shop.py").write_text(TESTS)
    environment = {
        "DJANGO_SETTINGS_MODULE": "shop",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "START_METHOD": start_method,
        "TMPDIR": str(tmp_path),
    }

    done = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=tmp_path,
        env={**child_environment(), **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )

    assert done.returncode == 0, done.stdout
    assert "W002" not in done.stdout
    _, summary = done.stdout.replace(f"{tmp_path}/", "").split('ALL_TASKS="warn" found ')
    count, _, rolled_back, receipt, _, _, thanks = summary.splitlines()
    assert count == "2 call site(s)."
    assert rolled_back.startswith("Its transaction rolled back")
    assert receipt == (
        "  test_shop.py:8 (pay) sends task receipt inside the atomic block at test_shop.py:6 (pay)"
    )
    assert thanks.startswith("  test_shop.py:15 (test_it) sends task thanks")
    assert not list(tmp_path.glob("celery-safeguards-*"))
