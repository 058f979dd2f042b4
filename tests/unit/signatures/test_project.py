"""`manage.py` in a project of its own, whose database and broker do not exist."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.environment import child_environment

APP = """
from celery import Celery
app = Celery("shop", broker="nothing://")
app.autodiscover_tasks()
"""
STEP = """
from celery_safeguards import SafeguardsStep as Step
app.steps["consumer"].add(Step)
"""
IMPORTS_APP = "from shop.celery import app\n"
FILES = {
    "shop/__init__.py": IMPORTS_APP,
    "shop/celery.py": APP,
    "shop/settings.py": """
INSTALLED_APPS = ["celery_safeguards", "shop"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "data/db.sqlite3"}}
""",
    "shop/tasks.py": "from celery_safeguards import safe_task\n@safe_task\ndef send(a): ...\n",
}


@pytest.fixture
def manage(tmp_path):
    def manage(*arguments, files=None):
        for name, text in {**FILES, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        done = subprocess.run(
            [sys.executable, "-B", "-m", "django", *arguments],
            cwd=tmp_path,
            env={**child_environment(), "DJANGO_SETTINGS_MODULE": "shop.settings"},
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, done.stdout + done.stderr

    return manage


def test_beats_table_is_checked_when_it_can_be_read(manage, tmp_path):
    files = {
        "shop/settings.py": FILES["shop/settings.py"] + 'INSTALLED_APPS += ["django_celery_beat"]',
        "shop/celery.py": APP
        + """
from django.core import checks
from django.db import connection
checks.register(lambda **_: connection.cursor())

@app.on_after_finalize.connect
def schedule(sender, **_):
    sender.add_periodic_task(60, sender.signature("shop.tasks.send", [1]), name="corrected")
""",
        # The real package does not install beside each Django that we support.
        "django_celery_beat/__init__.py": "",
        "django_celery_beat/models.py": "from django.db.models import Model\n"
        "class PeriodicTask(Model): ...",
    }
    assert manage("safeguards", "signatures", "--write", files=files)[0] == 0
    status, out = manage("safeguards", "signatures", "--check", files=files)
    assert status == 0
    assert "django-celery-beat's table cannot be read" in out

    (tmp_path / "data").mkdir()
    with closing(sqlite3.connect(tmp_path / "data" / "db.sqlite3")) as database:
        database.executescript("""
            CREATE TABLE django_celery_beat_periodictask
                (name, task, enabled, args, kwargs, queue, exchange, routing_key);
            INSERT INTO django_celery_beat_periodictask (name, task, enabled, args) VALUES
                ('fits', 'shop.tasks.send', 1, '[1]'), ('misfit', 'shop.tasks.send', 1, '[]'),
                ('off', 'gone', 0, '[]'), ('corrected', 'gone', 1, '[]'), ('stale', 'gone', 1, '');
        """)
    status, out = manage("safeguards", "signatures", "--check", files=files)
    assert status == 1
    assert "'stale' in django-celery-beat's table sends gone, and there is no such task" in out
    assert "'misfit' in django-celery-beat's table sends shop.tasks.send with arguments" in out
    assert "2 problems found" in out


def test_an_app_that_django_has_not_imported(manage, tmp_path):
    files = {"shop/__init__.py": ""}
    status, out = manage("safeguards", "signatures", "--write", files=files)
    assert (status, "Django has not imported your Celery app" in out) == (1, True)

    files["shop/celery.py"] = APP + STEP
    assert manage("safeguards", "signatures", "--write", files=files)[0] == 0
    assert "shop.tasks.send" in (tmp_path / "task-signatures.json").read_text()

    out = manage("check", files=files)[1]
    assert "W001" not in out
    assert "W003" in out
    assert "Import shop.celery in" in out


RECEIVER = """
from celery.signals import worker_init
@worker_init.connect
def enable(**_):
    app.steps["consumer"].add("celery_safeguards:SafeguardsStep")
"""
BY_A_VIEW = {
    "shop/__init__.py": "",
    "shop/celery.py": APP + STEP,
    "shop/settings.py": FILES["shop/settings.py"] + 'ROOT_URLCONF = "shop.urls"',
    "shop/urls.py": IMPORTS_APP + "urlpatterns = []",
}


@pytest.mark.parametrize(
    "files",
    [
        {"worker.py": IMPORTS_APP + STEP + "raise SystemExit('It must not be imported.')"},
        {"jobs/__init__.py": "", "jobs/worker.py": IMPORTS_APP + STEP},
        {"shop/celery.py": APP + RECEIVER},
        BY_A_VIEW,
    ],
)
def test_a_bootstep_that_only_a_worker_would_enable_is_no_warning(manage, files):
    assert "no issues" in manage("check", files=files)[1]


def test_what_only_mentions_the_bootstep_does_not_enable_it(manage):
    files = {
        "shop/celery.py": APP + "if False:" + STEP.replace("\n", "\n    "),
        "shop/notes.py": '"""SafeguardsStep"""\nfrom celery_safeguards import SafeguardsStep',
        "shop/broken.py": "SafeguardsStep(",
        "shop/test_workers.py": STEP,
        "venv/other.py": STEP,
    }
    assert "W001" in manage("check", files=files)[1]
