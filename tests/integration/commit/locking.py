"""Tasks that take a lock when they are called."""

from celery_once import QueueOnce
from celery_singleton import Singleton

from celery_safeguards import safe_task
from tests.project import app
from tests.project.models import Item

app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": app.conf.broker_url}}


class UnlocksInTheDatabase(Singleton):
    def unlock(self, lock):
        Item.objects.create(name="unlocked")


@safe_task(base=Singleton)
def singleton(value): ...


@safe_task(base=QueueOnce, once={"graceful": True})
def queued_once(value): ...


@safe_task(base=UnlocksInTheDatabase)
def locked_in_the_database(value): ...
