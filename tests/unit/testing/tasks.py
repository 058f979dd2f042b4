from celery import Task, shared_task
from django.db import transaction

from celery_safeguards import Skip, is_revoked, pending, revoke, safe_task
from tests.project.models import Item


@safe_task
def add(x, y=0):
    return x + y


@safe_task
def total(numbers):
    return sum(numbers)


@shared_task
def plain(value=None):
    return value


@safe_task(scope="shop:{shop}")
def sell(shop, name=""):
    Item.objects.create(name=name, value=shop)


@safe_task(scope="shop:{shop}")
def fan_out(shop, count):
    with transaction.atomic():
        for number in range(count):
            sell.delay(shop, str(number))


@safe_task(scope="shop:{shop}")
def close_shop(shop):
    before = is_revoked()
    revoke(f"shop:{shop}")
    return before


@safe_task(bind=True, max_retries=2)
def flaky(self, failures):
    with transaction.atomic():
        Item.objects.create(value=self.request.retries)
        if self.request.retries < failures:
            raise self.retry(exc=ConnectionError("not yet"), countdown=3600)


@safe_task(bind=True)
def become_add(self, x):
    return self.replace(add.s(x, 100))


@safe_task
def again():
    again.delay()


@safe_task(once=True)
def only_once():
    return "ran"


class Wrapping(Task):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


@safe_task(bind=True, base=Wrapping)
def own_id(self):
    return self.request.id


@safe_task(autoretry_for=(Exception,))
def decline(reason):
    raise Skip(reason)


@safe_task(scope="shop:{shop}")
def count_own(shop):
    return pending(f"shop:{shop}")
