"""Fixtures for the example project."""

import subprocess
import sys

import pytest

from tests.support.environment import ROOT, child_environment


@pytest.fixture
def example(monkeypatch):
    """The example's directory, with its modules importable."""
    directory = ROOT / "examples" / "campaigns"
    monkeypatch.syspath_prepend(directory)
    return directory


@pytest.fixture
def manage_example(example, tmp_path):
    def manage(*arguments, **variables):
        environment = {
            **{k: v for k, v in child_environment().items() if not k.startswith("CAMPAIGNS_")},
            "DJANGO_SETTINGS_MODULE": "mysite.settings",
            "CAMPAIGNS_DATA_DIR": str(tmp_path),
            **variables,
        }
        done = subprocess.run(
            [sys.executable, "manage.py", *arguments],
            cwd=example,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        return done.stdout

    return manage
