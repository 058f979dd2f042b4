"""django-celery-results, whose nightly clean-up deletes the results that a chord still needs."""

from collections.abc import Collection
from typing import Any

from celery.states import READY_STATES
from django.apps import apps
from django.db import router, transaction
from django.db.models import F
from django.utils import timezone

from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.protocols import App, Result


def renew_chords(app: App, groups: Collection[str]) -> None:
    """The clean-up goes by `date_done` alone."""
    counters, results = _model("ChordCounter"), _model("TaskResult")

    def members(connection: Connection, some: list[str]) -> list[str]:
        found = counters.objects.using(connection.alias).filter(group_id__in=some)
        return [task_id for each in found for task_id in _task_ids(each.group_result(app))]

    def renew(connection: Connection, ids: list[str]) -> None:
        found = results.objects.using(connection.alias).filter(task_id__in=ids)
        found.update(date_done=timezone.now())

    for some in sql.chunks(groups):
        ids = Database(router.db_for_write(counters), background=True).run(members, some)
        for chunk in sql.chunks(ids):
            Database(router.db_for_write(results), background=True).run(renew, chunk)


def expect_again(task_id: str, group: str) -> None:
    """It counts answers, and not members. One too many would end the chord with no body sent."""
    counters, results = _model("ChordCounter"), _model("TaskResult")
    counter = counters.objects.filter(group_id=group)
    answer = results.objects.filter(task_id=task_id, status__in=READY_STATES)
    # The answer goes with the count, so that a replay which was cut short can be repeated.
    with transaction.atomic(router.db_for_write(counters)):
        if counter.select_for_update().first() and answer.delete()[0]:
            counter.update(count=F("count") + 1)


def _model(name: str) -> Any:
    return apps.get_model("django_celery_results", name)


def _task_ids(result: Result) -> list[str]:
    """A member that is a chain may end in a group."""
    if (members := getattr(result, "results", None)) is None:
        return [result.id]
    return [task_id for member in members for task_id in _task_ids(member)]
