import os

from celery.signals import worker_init, worker_ready
from django.utils.module_loading import import_string

from tests.project import time_outs
from tests.project.config import config

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "tests.project.settings")

app = import_string(config.app_class)("project", **config.app_options)
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()

if config.celery.get("broker_url", "").startswith("sqla+"):
    from kombu.transport import sqlalchemy

    # At once a second, workers poll in step, and the same one takes nearly every message.
    sqlalchemy.Transport.polling_interval = 0.05

if config.celery.get("broker_url", "").startswith("sqs"):
    from kombu.transport import SQS

    # moto answers a poll with a 5xx now and then. kombu 5.7.0 makes a list of that, and exits.
    stock = SQS.Channel._on_messages_ready
    SQS.Channel._on_messages_ready = lambda *args: stock(*args[:-1], args[-1] or {})

if config.plugin and config.bootstep:
    from celery_safeguards import SafeguardsStep

    app.steps["consumer"].add(SafeguardsStep)

worker_init.connect(time_outs.lengthen_in_worker)


@worker_ready.connect
def tell_the_harness(**kwargs):
    if config.directory:
        (config.directory / f"{config.name}.ready").touch()
