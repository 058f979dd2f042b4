"""Install the package outside the checkout, and follow the first page of the manual."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import celery_safeguards
from tests.support.environment import child_environment
from tests.support.process import Process
from tests.unit.manual.pages import ROOT, samples

SOURCE = Path(celery_safeguards.__file__).parent
PROGRAMS = {"python": [], "django-admin": ["-m", "django"], "celery": ["-m", "celery"]}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def files_in(package):
    found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {path.relative_to(package) for path in found}


@pytest.fixture
def installed(tmp_path):
    """pip clones a git URL, builds the wheel and installs that."""
    clone, target = tmp_path / "clone", tmp_path / "site-packages"
    shutil.copytree(SOURCE, clone / SOURCE.name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], [*identity, "commit", "--message=all"]):
        run("git", *step, cwd=clone)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        *offline,
        f"--target={target}",
        f"git+{clone.as_uri()}",
    )
    return target


def test_getting_started_works_as_written(installed, site, tmp_path):
    assert files_in(installed / SOURCE.name) == files_in(SOURCE)
    project = tmp_path / "project"
    project.mkdir()
    environment = {
        **child_environment(),
        "PYTHONPATH": os.fspath(installed),
        "BROKER_URL": site.client.app.conf.broker_url,
    }
    del environment["DJANGO_SETTINGS_MODULE"]
    where = {"cwd": project, "env": environment}
    unconfigured = "import celery_safeguards; print(celery_safeguards.__file__)"
    assert run(sys.executable, "-c", unconfigured, **where).startswith(str(installed))

    worker = None
    for language, text in samples(ROOT / "docs/getting-started.md"):
        if language == "python":
            with (project / re.match(r"# ([\w/]+\.py)", text)[1]).open("a") as file:
                file.write(text)
            continue
        for program, *arguments in map(shlex.split, text.splitlines()):
            if program == "pip":
                continue
            command = [sys.executable, *PROGRAMS[program], *arguments]
            if program == "celery":
                worker = Process(command, tmp_path / "worker.log", **where)
            else:
                run(*command, **where)

    worker.start()
    try:
        worker.wait_for_log("Hello, after the cutoff")
        worker.wait_for_log("scope 'campaign:1' was revoked with cutoff")
    finally:
        worker.kill()
    assert worker.logs().count("Hello") == 1
    assert "no issues" in run(sys.executable, "manage.py", "check", **where)
