import sys
from itertools import count
from textwrap import dedent
from types import ModuleType

import pytest
from celery import Celery

from celery_safeguards import task
from tests.project.celery import app as projects_app
from tests.support.operations import safeguards

HEAD = "from functools import partial, wraps\nfrom celery_safeguards import safe_task\n"


class Releases:
    """Makes a new Celery app, with these tasks alone, for each release of a project."""

    def __init__(self, directory, settings, monkeypatch):
        self.path = directory / "task-signatures.json"
        self._settings, self._monkeypatch, self._numbers = settings, monkeypatch, count()

    def load(self, source, main="shop", safeguards=None, **conf):
        self._settings.CELERY_SAFEGUARDS = safeguards or {}
        app = Celery(main, fixups=[], changes=conf)
        # Other tests' shared tasks stay out of this app, and its tasks out of theirs.
        for name in [name for name in app.tasks if not name.startswith("celery.")]:
            del app.tasks[name]
        self._monkeypatch.setattr(task, "shared_task", lambda **o: app.task(shared=False, **o))
        self._monkeypatch.setattr(task, "declared", [])
        file = self.path.with_name(f"release_{next(self._numbers)}.py")
        file.write_text(HEAD + dedent(source))
        module = ModuleType("shop.tasks")
        module.app = app
        self._monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(compile(file.read_text(), file, "exec"), vars(module))
        return app

    def write(self, source, **options):
        self.load(source, **options)
        return safeguards("signatures", "--write").out

    def check(self, source, fails=False, **options):
        __tracebackhide__ = True
        self.load(source, **options)
        ran = safeguards("signatures", "--check", fails=fails)
        return ran.out + ran.error


@pytest.fixture
def releases(tmp_path, settings, monkeypatch):
    """No test that takes it may use the database, unless it asks for one."""
    monkeypatch.chdir(tmp_path)
    yield Releases(tmp_path, settings, monkeypatch)
    projects_app.set_current()
