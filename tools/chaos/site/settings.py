import os

from accidents import variants
from mysite.settings import *  # noqa: F403
from mysite.settings import DATABASES

from tools.chaos.site import audit

DEBUG = False
INSTALLED_APPS = ["celery_safeguards", "campaigns"]
MIDDLEWARE = []
ROOT_URLCONF = None
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
DATABASES["default"]["ENGINE"] = f"django.db.backends.{os.environ['CHAOS_ENGINE']}"

# A login for each task would take most of the machine.
DATABASES["default"]["CONN_MAX_AGE"] = None
CELERY_DB_REUSE_MAX = 1000

CELERY_IMPORTS = ["campaigns.actions"]
CELERY_TASK_ANNOTATIONS = {"campaigns.tasks.send_preview": {"acks_late": False}}

variants.apply(INSTALLED_APPS, once=os.environ["CHAOS_MODE"] == "once")
audit.install()
