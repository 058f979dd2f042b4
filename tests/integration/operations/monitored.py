"""A project with metrics and a broken receiver: task module, URLconf and WSGI application."""

import os

from celery.signals import worker_init
from django.db import transaction
from django.http import HttpResponse
from django.urls import path

from celery_safeguards import metrics, pause, resume, signals
from tests.integration.operations import tasks
from tests.project.probes import record

EVENTS = ["deferred", "sent", "relayed", "parked", "requeued", "given_up", "revoked", "skipped"]
EVENTS += ["paused", "resumed", "suspended"]


def hear_and_fail(name):
    def receiver(signal, sender, **details):
        record("signal", name, fields=sorted(details))
        raise RuntimeError("a broken receiver")

    return receiver


for name in EVENTS:
    getattr(signals, name).connect(hear_and_fail(name), weak=False)

metrics.install()


@worker_init.connect
def serve_metrics(**_):
    metrics.serve(int(os.environ["METRICS_PORT"]))


def send(request):
    with transaction.atomic():
        tasks.send.delay(1, "from the web")
    return HttpResponse(str(os.getpid()))


def change(request, function):
    function("campaign:1")
    return HttpResponse()


urlpatterns = [
    path("metrics", metrics.view),
    path("send", send),
    path("pause", change, {"function": pause}),
    path("resume", change, {"function": resume}),
]
