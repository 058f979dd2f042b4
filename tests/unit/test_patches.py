"""Which patches a process gets."""

import subprocess
import sys

SCRIPT = """
import celery, django
from django.conf import settings
settings.configure(INSTALLED_APPS=["celery_safeguards"], CELERY_SAFEGUARDS={settings})
app = celery.Celery(broker="memory://")
django.setup()
from celery_safeguards import safe_task
from celery_safeguards.compat import patches
{code}
print(*(name for name, patch in vars(patches).items() if getattr(patch, "_installed", None)))
"""
ALWAYS = {"SEND_TASK", "REPLACE", "REVOKE", "ASYNC_TO_SYNC"}
FOR_WAITING = {"APPLY_ASYNC", "APPLY", "WORKFLOWS", "ON_COMMIT"}


def installed(code="", **settings):
    script = SCRIPT.format(code=code, settings=settings)
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def test_a_patch_comes_with_the_first_feature_that_needs_it():
    assert installed("app.send_task('other'); assert not app.finalized") == ALWAYS
    assert installed(ALL_TASKS=True) == ALWAYS | FOR_WAITING
    for_warning = {"ENTER_ATOMIC", "EXIT_ATOMIC", "ANY_WAIT"}
    assert installed(ALL_TASKS="warn") == ALWAYS | FOR_WAITING | for_warning
    assert installed("safe_task(lambda: 1)") == {*ALWAYS, *FOR_WAITING, "CALL"}
