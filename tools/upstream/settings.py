"""The Django project around Celery's tests. Stock has one too, so that only the plugin differs."""

import json
import os

UPSTREAM = json.loads(os.environ["UPSTREAM"])

SECRET_KEY = "upstream"
TIME_ZONE = "UTC"
DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", **UPSTREAM["database"]}}
INSTALLED_APPS = [] if UPSTREAM["mode"] == "stock" else ["celery_safeguards"]
CELERY_SAFEGUARDS = {"ALL_TASKS": UPSTREAM["mode"] == "all-tasks"}
