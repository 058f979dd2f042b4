"""Two releases of one project."""

from functools import wraps

from celery import Task, current_app, shared_task
from celery.signals import task_failure, task_unknown
from celery.worker.control import control_command
from django.db import transaction
from django.dispatch import receiver

from celery_safeguards import safe_task, signals
from tests.project.models import Item
from tests.project.probes import RELEASE, pause_at, record


class Reporting(Task):
    def on_failure(self, exc, task_id, args, kwargs, einfo):
        record("on_failure", type(exc).__name__, task_id=self.request.id)


@shared_task(name="step")
def step(*args):
    record("step", args)
    return "done"


@shared_task(name="errback")
def errback(request, exc, traceback):
    pause_at("errback")
    record("errback", type(exc).__name__, task_id=request.id)


@shared_task(name="errback_by_id")
def errback_by_id(task_id):
    record("errback_by_id", task_id)


@shared_task(name="broken_errback")
def broken_errback(request, exc, traceback):
    raise RuntimeError("a broken errback")


@shared_task(name="broken")
def broken():
    raise TypeError("from the body")


@shared_task(name="count_items")
def count_items():
    record("items", Item.objects.count())


def with_session(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


@shared_task(name="injected")
@with_session
def injected(session, value):
    return [session, value]


class Unwrapping(Task):
    def before_start(self, task_id, args, kwargs):
        kwargs.pop("tenant")


@shared_task(name="untyped", base=Unwrapping, typing=False)
def untyped():
    return "ran"


class OldClassBased(Task):
    name = "class_based"

    def run(self, value):
        return RELEASE


class NewClassBased(OldClassBased):
    def run(self, value, extra=None):
        return RELEASE


current_app.register_task(NewClassBased() if RELEASE == "new" else OldClassBased())


def novelty(*args):
    pause_at("novelty")
    record("novelty", args[0] if args else None)
    return "new"


if RELEASE == "new":
    novelty = shared_task(name="novelty")(novelty)

    @safe_task(name="scoped", scope="campaign:{campaign_id}")
    def scoped(campaign_id):
        record("scoped", campaign_id)

    @shared_task(name="greet")
    def greet(name, politely=False):
        return RELEASE

    @shared_task(name="export", bind=True, autoretry_for=[OSError])
    @transaction.atomic
    def export(self, report):
        return RELEASE

    @shared_task(name="describe", bind=True)
    def describe(self, *args, **kwargs):
        request = self.request
        plain = ("retries", "eta", "expires", "group", "root_id", "timelimit", "reply_to", "tenant")
        facts = {name: getattr(request, name) for name in plain}
        facts["priority"] = request.properties.get("priority")
        record("described", {**facts, "args": args, "kwargs": kwargs})

    @shared_task(name="retrying", bind=True)
    def retrying(self):
        if not self.request.retries:
            raise self.retry(countdown=0)
        record("retried")

    @shared_task(name="tell_id", bind=True)
    def tell_id(self):
        record("id", repr(self.request.id), task_id=None)

    @shared_task(name="reports")
    def reports(*args):
        record("reports")

else:

    @shared_task(name="greet", base=Reporting)
    def greet(name):
        return RELEASE

    @safe_task(name="export", scope="report:{report}")
    @transaction.atomic
    def export(report, legacy):
        return RELEASE


@control_command()
def learn_novelty(state):
    state.app.task(name="novelty")(novelty)
    state.consumer.update_strategies()


@receiver(signals.parked)
def _parked(sender, task_id, requeues, **_):
    record("parked", requeues, task_id=task_id)


@task_unknown.connect
def _unknown(name, id, **_):
    record("task_unknown", name, task_id=id)


@task_failure.connect
def _failure(task_id, exception, **_):
    record("task_failure", type(exception).__name__, task_id=task_id)
