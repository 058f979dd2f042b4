"""Beat's entries, which name their tasks as text and go on sending whatever the code says."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import Error, router
from django.utils.module_loading import import_string

from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.operations.signatures.release import (
    Finding,
    Release,
    destination,
    is_retired,
    name_that_runs,
)
from celery_safeguards.utils.protocols import App, Args, Kwargs
from celery_safeguards.utils.text import describe
from celery_safeguards.worker.capabilities import argument_check

#: Seconds. A database that CI cannot reach must not hang the check.
TIMEOUT = 5
_ENABLED_ROWS = (
    "SELECT name, task, args, kwargs, queue, exchange, routing_key "
    "FROM django_celery_beat_periodictask WHERE enabled ORDER BY name"
)


@dataclass(frozen=True)
class _Entry:
    label: str
    task: str
    args: Args
    kwargs: Kwargs
    options: Kwargs


def findings(app: App, releases: Collection[Release]) -> Iterator[Finding]:
    schedule = app.conf.beat_schedule or {}
    entries = {name: _from_settings(name, each) for name, each in schedule.items()}
    try:
        # Beat overwrites a row with the entry of the same name in the settings.
        entries = {**dict(_from_table()), **entries}
    except (Error, ImproperlyConfigured) as error:
        yield Finding(
            f"django-celery-beat's table cannot be read ({describe(error)}).",
            "Its entries were not checked.",
            is_breaking=False,
        )
    ours = [(name, task.queue) for release in releases for name, task in release.tasks.items()]
    packages = {name.partition(".")[0] for name, _ in ours}
    queues = {app.conf.task_default_queue, None, *(queue for _, queue in ours)}
    by_function = {name.rpartition(".")[2]: name for name in sorted(app.tasks)}
    for entry in entries.values():
        sends = f"{entry.label} sends {entry.task or 'a task with no name'}"
        if is_retired(entry.task):
            yield Finding(
                f"{sends}, which is retired.",
                "Each run would end as REVOKED.",
                ("Remove the entry.",),
            )
        elif runs := name_that_runs(app, entry.task):
            if misfit := _misfit(app, runs, entry):
                yield Finding(
                    f"{sends} with arguments that do not fit ({misfit}).",
                    "Each run would fail.",
                    ("Correct the entry's arguments, or let the task accept them.",),
                )
        elif entry.task.partition(".")[0] in packages or (
            (queue := destination(app, entry.task, entry.args, entry.kwargs, entry.options))
            in queues
        ):
            meant = by_function.get(entry.task.rpartition(".")[2])
            yield Finding(
                f"{sends}, and there is no such task.",
                "Each run would be parked, and then fail.",
                (f"Correct the name{f' (to {meant}?)' if meant else ''}, or remove the entry.",),
            )
        else:
            yield Finding(
                f"{sends} to {queue}, which no task of this project uses.",
                "It is taken to be another service's, and was not checked.",
                is_breaking=False,
            )


def _misfit(app: App, name: str, entry: _Entry) -> str | None:
    try:
        if check := argument_check(app.tasks[name]):
            check(*entry.args, **entry.kwargs)
    except TypeError as error:
        return str(error)
    return None


def _from_settings(name: str, given: object) -> _Entry:
    entry = given if isinstance(given, Mapping) else {}
    return _Entry(
        f"Beat entry {name!r} in the settings",
        str(entry.get("task") or ""),
        entry.get("args") or (),
        entry.get("kwargs") or {},
        entry.get("options") or {},
    )


def _from_table() -> Iterator[tuple[str, _Entry]]:
    if not apps.is_installed("django_celery_beat"):
        return
    alias = router.db_for_read(import_string("django_celery_beat.models.PeriodicTask"))
    rows = Database(alias, timeout=TIMEOUT).run(sql.fetch, _ENABLED_ROWS)
    for name, task, args, kwargs, queue, exchange, routing_key in rows:
        with suppress(ValueError):  # Beat disables a row whose arguments are not JSON.
            yield (
                name,
                _Entry(
                    f"Beat entry {name!r} in django-celery-beat's table",
                    task,
                    json.loads(args or "[]") or (),
                    json.loads(kwargs or "{}") or {},
                    {"queue": queue, "exchange": exchange, "routing_key": routing_key},
                ),
            )
