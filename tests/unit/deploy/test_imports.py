"""What a process loads of the worker's and the sweep's code."""

import subprocess
import sys

SETUP = """
import sys, celery, django
from django.conf import settings
settings.configure(INSTALLED_APPS=["celery_safeguards"])
django.setup()
"""


def modules_after(code):
    script = f"{SETUP}\n{code}\nprint(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True).split()


def test_a_web_process_loads_the_bootstep_alone():
    modules = modules_after("import celery_safeguards.tasks")
    theirs = ("celery_safeguards.worker.", "celery_safeguards.revocation.sweep")
    assert [name for name in modules if name.startswith(theirs)] == [f"{theirs[0]}bootstep"]


def test_recovery_needs_no_redis_py_on_another_broker():
    modules = modules_after("""
for name in [name for name in sys.modules if name.partition(".")[0] == "redis"]:
    del sys.modules[name]
from celery_safeguards.revocation.sweep import recovery
app = celery.Celery(broker="memory://")
assert (recovery.has_unfinished(app), recovery.finish(app)) == (False, None)
""")
    assert "celery_safeguards.revocation.sweep.recovery" in modules
    assert not {"redis", "celery_safeguards.revocation.sweep.queues"} & set(modules)
