"""Safe tasks with the plugin, and plain ones with `plugin=False`."""

from celery import shared_task
from django.db import connection, transaction

from tests.project.config import config
from tests.project.probes import RELEASE, pause_at, record

if config.plugin:
    from celery_safeguards import safe_task
else:

    def safe_task(scope=None, once=False, **options):
        return shared_task(**options)


@safe_task(name="stock.job")
def job(value=None):
    record("ran", value if len(str(value)) < 100 else "large")
    return value


@safe_task(name="stock.scoped", scope="campaign:{campaign}")
def scoped(campaign, value=None):
    record("ran", value)


@safe_task(name="stock.once", once=True, acks_late=True)
def once(value=None):
    record("ran", value)


@safe_task(name="stock.ask", scope="questions")
def ask(statement):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(statement)
        answer = cursor.fetchone()[0]
    scoped.apply_async([1], queue="children")
    pause_at("ask")
    record("answer", answer)


@safe_task(name="stock.progress", bind=True)
def progress(self):
    self.update_state(state="PROGRESS")
    record("progressed")
    pause_at("progress")


@shared_task(name="stock.double")
def double(value):
    return 2 * value


if RELEASE == "new":

    @safe_task(name="stock.novelty")
    def novelty(value=None):
        record("ran", value)
