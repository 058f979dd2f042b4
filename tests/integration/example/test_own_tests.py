"""The example's own tests and checks, run as its README says."""

import subprocess
import sys

import pytest

from tests.support.environment import child_environment
from tests.support.servers import Postgres


@pytest.fixture
def manage(example, tmp_path):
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


def test_they_pass_on_sqlite_and_touch_no_broker(manage, tmp_path):
    output = manage("test")

    assert "Ran 6 tests" in output
    assert "System check identified no issues" in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.postgres
def test_they_pass_on_postgresql(manage, servers):
    postgres = servers.get(Postgres)
    url = f"postgresql://{postgres.user}@{postgres.host}:{postgres.port}/campaigns"

    assert "Ran 6 tests" in manage("test", "--no-input", CAMPAIGNS_DATABASE_URL=url)


def test_no_migration_is_missing(manage):
    assert "No changes detected" in manage("makemigrations", "campaigns", "--check", "--dry-run")
