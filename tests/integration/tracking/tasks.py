"""They are plain shared tasks where a process has no plugin, and run on release 0.1 too."""

import asyncio
import ctypes
import os
import signal
import time

from celery import Task, shared_task
from celery.exceptions import Reject
from celery.signals import task_postrun
from django.db import transaction

from tests.project.config import config
from tests.project.probes import die, pause_at, record

if config.plugin:
    from celery_safeguards import safe_task as task
    from celery_safeguards import signals

    def note_giving_up(task_id, reason, **_):
        record("given up", task_id, reason=reason)

    def note_skip(cause, queue, **_):
        record("skipped", [cause, queue])

    signals.given_up.connect(note_giving_up)
    signals.skipped.connect(note_skip)
else:

    def task(scope=None, once=None, durable=None, **options):
        return shared_task(**options)


def work(value=None, gate="work"):
    record("started", value)
    pause_at(gate)
    record("finished", value)
    return value


plain = task(name="tracking.plain", track_started=True)(work)
late = task(name="tracking.late", acks_late=True)(work)
resilient = task(name="tracking.resilient", acks_late=True, reject_on_worker_lost=True)(work)
scoped = task(name="tracking.scoped", scope="job:{value}")(work)
single = task(name="tracking.single", once=True)(work)
quiet = task(name="tracking.quiet", ignore_result=True)(work)
chatty = task(name="tracking.chatty", durable=False)(work)
undecorated = shared_task(name="tracking.undecorated")(work)
slow_to_end = task(name="tracking.slow_to_end", acks_late=True)(work)


@task_postrun.connect
def pause_once_the_result_is_stored(task, **_):
    if task.name == "tracking.slow_to_end":
        pause_at("ended")


@task(name="tracking.after")
def after(*results):
    record("after", results)


@task(name="tracking.alarm")
def alarm(request, error, traceback):
    record("alarm", type(error).__name__)


@task(name="tracking.slow_alarm")
def slow_alarm(request, error, traceback):
    record("alarm")
    pause_at("alarm")


@task(name="tracking.large", acks_late=True)
def large(text):
    work(len(text))


@task(name="tracking.overruns_once", acks_late=True, acks_on_timeout=False, time_limit=3)
def overruns_once():
    if not (config.directory / "overran").exists():
        (config.directory / "overran").touch()
        time.sleep(60)
    work("again")


@task(name="tracking.breaks")
def breaks(*args):
    record("started", "breaks")
    raise ValueError(f"broken by {args}")


@task(name="tracking.retries", bind=True, max_retries=None, acks_late=True)
def retries(self, times, countdown=0):
    record("tried", self.request.retries)
    if self.request.retries < times:
        raise self.retry(countdown=countdown, exc=KeyError())


@task(name="tracking.moves_on", bind=True)
def moves_on(self, value):
    if not self.request.retries:
        work(value)
        raise self.retry(countdown=0, queue="later")


@task(name="tracking.replaced", bind=True)
def replaced(self):
    raise self.replace(plain.s("replacement"))


@task(name="tracking.rejects", bind=True, acks_late=True)
def rejects(self, requeue):
    record("rejecting")
    if not (config.directory / "rejected").exists():
        (config.directory / "rejected").touch()
        raise Reject(requeue=requeue)


@task(name="tracking.overruns", time_limit=1)
def overruns():
    time.sleep(60)


@task(name="tracking.dies")
def dies():
    record("started", "dies")
    die()


@task(name="tracking.dies_again", acks_late=True, reject_on_worker_lost=True)
def dies_again():
    record("started", "dies again")
    die()


@task(name="tracking.kills_worker", acks_late=True)
def kills_worker():
    record("started", "kills")
    os.killpg(0, signal.SIGKILL)  # The harness gives each worker a process group of its own.


@task(name="tracking.stuck", acks_late=True)
def stuck(seconds):
    record("started", "stuck")
    ctypes.PyDLL(None).sleep(seconds)  # It keeps the GIL, so no thread of the process runs.


class OwnFailure(Task):
    def on_failure(self, exc, *args):
        record("on_failure", type(exc).__name__)


handled = task(name="tracking.handled", base=OwnFailure)(work)


@task(name="tracking.breaks_once")
def breaks_once():
    if not (config.directory / "broke").exists():
        (config.directory / "broke").touch()
        raise ValueError
    return "next step"


@task(name="tracking.retried_if_lost", retry_on_worker_lost=True, default_retry_delay=60)
def retried_if_lost():
    die()


@task(name="tracking.large_step")
def large_step(text):
    work(len(text))


@task(name="tracking.fans_out")
def fans_out(count, size):
    from celery_safeguards import immediately

    with transaction.atomic(), immediately():
        for _ in range(count):
            large_step.apply_async(["x" * size], queue="nobody")
    pause_at("sent")


@task(name="tracking.cancelled", acks_late=True)
def cancelled():
    record("started", "cancelled")
    raise asyncio.CancelledError
