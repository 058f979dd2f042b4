import json

from celery import group, shared_task
from django.db import transaction

from celery_safeguards import safe_task
from tests.project.models import Item
from tests.project.probes import record


@safe_task
def job(value=None):
    record("ran", value)
    return value


@safe_task(scope="jobs")
def scoped(value=None):
    record("ran", value)


@safe_task(on_commit=False)
def hasty(value):
    record("ran", value)


@safe_task(durable=False)
def fleeting(value):
    record("ran", value)


@shared_task
def plain(value=None):
    record("ran", value)
    return value


@safe_task
def add(first, second):
    record("added", first + second)
    return first + second


@safe_task
def total(numbers):
    record("total", sum(numbers))
    return sum(numbers)


@safe_task
def look_up(name):
    record("found", Item.objects.filter(name=name).exists())


@safe_task(bind=True)
def retrying(self, countdown=0):
    with transaction.atomic():
        Item.objects.create(name=f"attempt {self.request.retries}")
        job.delay(f"child of attempt {self.request.retries}")
        if not self.request.retries:
            raise self.retry(countdown=countdown)
    return "retried"


@safe_task(bind=True)
def replacing(self, with_chain):
    with transaction.atomic():
        job.delay("child of the replaced")
        return self.replace(add.s(1, 2) | add.s(4) if with_chain else add.s(10, 20))


@safe_task(bind=True)
def undoing(self):
    json.dumps(vars(self.request))  # As a logging filter may.
    with transaction.atomic():
        job.delay("rolled back")
        group(job.s("rolled back"), job.s("rolled back")).delay()
        (job.si("rolled back") | job.si("rolled back")).delay()
        transaction.set_rollback(True)
    job.delay("kept")


@safe_task
def delegate(value):
    job.delay(value)
