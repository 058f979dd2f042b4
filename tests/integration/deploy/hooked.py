"""A project that carries a request's id in a keyword, which its tasks never see."""

from celery import shared_task
from celery.signals import before_task_publish, task_prerun

from tests.project.config import config
from tests.project.probes import RELEASE, record

if RELEASE == "new":

    @shared_task(name="hooked.new")
    def new(label):
        record("hooked", label)


def add(body, **_):
    body[1]["request_id"] = 7


def remove(kwargs, **_):
    kwargs.pop("request_id", None)


if config.directory:  # Not in pytest's own process.
    before_task_publish.connect(add)
    task_prerun.connect(remove)
