import os

from celery import Celery

from celery_safeguards import SafeguardsStep

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "mysite.settings")

app = Celery("mysite")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.steps["consumer"].add(SafeguardsStep)
app.autodiscover_tasks()
