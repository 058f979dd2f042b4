from functools import partial

from celery import shared_task
from celery.contrib.django.task import DjangoTask
from django.db import transaction

from celery_safeguards import safe_task


class WithLambda(DjangoTask):
    def apply_async(self, *args, **options):  # [lambda base]
        transaction.on_commit(lambda: super(WithLambda, self).apply_async(*args, **options))


class WithPartial(DjangoTask):
    def apply_async(self, *args, **options):  # [partial base]
        transaction.on_commit(partial(super().apply_async, *args, **options))


def job(*args):
    return args


def task(name, decorator=shared_task, **options):
    return decorator(name=name, **options)(job)


plain = task("plain")
other = task("other")
safe = task("safe", safe_task)
at_once = task("at_once", safe_task, on_commit=False)
fragile = task("fragile", safe_task, durable=False)
based = [task(f"based{n}", base=base) for n, base in enumerate([WithLambda, WithPartial] * 2)]


@shared_task(name="parent")
def parent():
    plain.delay()


@shared_task(name="atomic_parent", bind=True, max_retries=1)
def atomic_parent(self):
    with transaction.atomic():  # [body's block]
        if not self.request.retries:
            raise self.retry(countdown=0)
        plain.delay()  # [body's call]
