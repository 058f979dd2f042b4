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
DATABASES["default"]["CONN_MAX_AGE"] = None

CELERY_IMPORTS = ["campaigns.actions"]
CELERY_DB_REUSE_MAX = 1000
CELERY_BROKER_CONNECTION_MAX_RETRIES = None
CELERY_BROKER_TRANSPORT_OPTIONS = {"unacked_mutex_expire": 5}
# A run may have no new worker for minutes, and that must not use up a task's patience.
CELERY_SAFEGUARDS = {"RELAY_AFTER": 3, "REQUEUE_DELAY": 10, "MAX_REQUEUES": 1000}

variants.apply(INSTALLED_APPS, once=os.environ["CHAOS_MODE"] == "once")
audit.install()
