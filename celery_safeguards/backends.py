"""Asking a result backend whether it is there, and what it has on a task."""

import logging
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import lru_cache, partial
from time import time
from typing import TYPE_CHECKING, NamedTuple, cast
from uuid import uuid4

from celery import states
from celery.backends.base import DisabledBackend
from celery.exceptions import WorkerLostError
from celery.utils.time import maybe_iso8601
from django.db import Error, connections
from kombu.exceptions import ContentDisallowed

from celery_safeguards import canvas
from celery_safeguards.contrib import results
from celery_safeguards.policy import backend_of
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.protocols import App, Backend, Request
from celery_safeguards.utils.text import describe
from celery_safeguards.utils.timestamps import from_datetime

if TYPE_CHECKING:
    from celery.backends.redis import RedisBackend

#: Seconds by which the clocks of a worker and of the database may differ.
CLOCK_SKEW = 2

_PROBE_ID = "celery-safeguards-probe"
_ZONE_STEP = timedelta(minutes=15)


class StoredResult(NamedTuple):
    state: str = states.PENDING
    #: On the clock of the host that stored it, if the backend says.
    stored_at: int | None = None
    is_worker_lost: bool = False


def keeps_results(backend: Backend) -> bool:
    return backend.persistent and not isinstance(backend, DisabledBackend)


def result_of(app: App, task_name: str, task_id: str) -> StoredResult:
    if not keeps_results(backend := backend_of(app, task_name)):
        return StoredResult()
    try:
        meta = backend.get_task_meta(task_id, cache=False)
    except ContentDisallowed:  # It has a result that this process may not read, so leave that.
        return StoredResult(states.SUCCESS)
    done = maybe_iso8601(meta.get("date_done"))
    stored_at = from_datetime(_with_zone(done, backend)) if done else None
    return StoredResult(meta["status"], stored_at, isinstance(meta.get("result"), WorkerLostError))


def _with_zone(done: datetime, backend: Backend) -> datetime:
    if done.tzinfo or _is_in_django(backend):  # Without USE_TZ, Django's dates are local.
        return done.astimezone(timezone.utc)
    if _is_a(backend, "celery.backends.database", "DatabaseBackend"):
        return done.replace(tzinfo=_zone_of(backend, minute=int(time() // 60)))
    return done.replace(tzinfo=timezone.utc)


@lru_cache(maxsize=16)
def _zone_of(backend: Backend, minute: int) -> timezone:
    """SQLAlchemy's dates are in UTC, in Celery's zone or in the server's. Only a write tells."""
    probe_id = f"{_PROBE_ID}-{uuid4().hex}"
    backend.store_result(probe_id, None, states.SUCCESS)
    try:
        done = maybe_iso8601(backend.get_task_meta(probe_id, cache=False)["date_done"])
    finally:
        backend.forget(probe_id)
    ahead = done.replace(tzinfo=timezone.utc) - datetime.now(timezone.utc)
    return timezone(round(ahead / _ZONE_STEP) * _ZONE_STEP)


def require(app: App, task_name: str) -> None:
    """Raise while the result backend is away, for a caller that would rather not wait for it."""
    if keeps_results(backend := backend_of(app, task_name)):
        backend.get_state(_PROBE_ID)


def takes_results(backend: Backend) -> bool:
    """By a write, since a full Redis can still be read."""
    if keeps_results(backend):
        try:
            backend.store_result(_PROBE_ID, None, states.PENDING)
        except Exception as error:
            raise_if_interrupt(error)
            template = "Cannot end tasks until the result backend is back (%s)."
            log.once(logging.ERROR, "backend", template, describe(error))
            _drop_lost_connections()
            return False
        with suppress(Exception):
            backend.forget(_PROBE_ID)
    return True


def chord_renewer(app: App) -> Callable[[Collection[str]], None] | None:
    """What keeps these chords' finished parts from expiring. None if we cannot, or need not."""
    if not (backend := app.backend).expires:
        return None
    if redis := redis_backend(app):
        return partial(_renew_in_redis, redis)
    return partial(results.renew_chords, app) if _is_in_django(backend) else None


def reopen_workflow(app: App, request: Request) -> None:
    """Undo the end of a task's workflow, before a replay. A chord would read the old results."""
    if _is_in_django(app.backend):
        for member in canvas.members_of(request):
            results.expect_again(member.task_id, member.group)
    for step in canvas.later_steps(request):
        backend, task_id = backend_of(app, step["task"]), canvas.options_of(step).get("task_id")
        if task_id and keeps_results(backend):
            backend.forget(task_id)


def _is_in_django(backend: Backend) -> bool:
    return _is_a(backend, "django_celery_results.backends.database", "DatabaseBackend")


def redis_backend(app: App) -> "RedisBackend | None":
    is_redis = _is_a(app.backend, "celery.backends.redis", "RedisBackend")
    return cast("RedisBackend", app.backend) if is_redis else None


def knows_chord(backend: "RedisBackend", group: str) -> bool:
    """It does from just before the last member is sent, until the body is."""
    return backend.get(backend.get_key_for_group(group, ".s")) is not None


def _is_a(backend: Backend, module: str, name: str) -> bool:
    """With no import, since its package may be missing."""
    return isinstance(backend, getattr(sys.modules.get(module), name, ()))


def _renew_in_redis(backend: "RedisBackend", groups: Collection[str]) -> None:
    for group in groups:
        for suffix in ("", ".j", ".s", ".t"):
            backend.expire(backend.get_key_for_group(group, suffix), backend.expires)


def _drop_lost_connections() -> None:
    """A backend may use Django's, which replaces a lost connection only between requests."""
    for each in connections.all(initialized_only=True):
        if each.connection is not None and not each.in_atomic_block and not each.is_usable():
            with suppress(Error):
                each.close()
