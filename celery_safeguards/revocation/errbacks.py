"""Errbacks that Celery calls as functions, in the process where a task has failed."""

from contextlib import suppress

from celery.app.task import Context

from celery_safeguards import conf, lifecycle, lineage
from celery_safeguards.compat.celery import current_task
from celery_safeguards.compat.patches import Method
from celery_safeguards.db import revocations
from celery_safeguards.db.connections import CALL_TIMEOUT, Database
from celery_safeguards.lifecycle import Skipped
from celery_safeguards.message import Header
from celery_safeguards.policy import scopes_of
from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import Args, Backend, Kwargs, Request, Task
from celery_safeguards.utils.timestamps import END_OF_TIME


def call_errbacks(stock: Method, backend: Backend, request: Request, /, *args: object) -> object:
    with setting(lineage.failed, (request, current_task())):
        return stock(backend, request, *args)


def skip_if_revoked(task: Task, args: Args, kwargs: Kwargs) -> bool:
    """For any call of a task as a function. True if it is an errback that is not to run."""
    if (failed := lineage.failed.get()) is None or (rules := scopes_of(task)) is None:
        return False
    request, caller = failed
    if current_task() is not caller or lineage.is_inline(request):
        return False
    # For a chord's body Celery makes up a request, which has no header.
    text = lineage.header_of(request) or (caller and lineage.header_of(caller.request))
    header = Header.load(text)
    header.stamp = header.stamp or END_OF_TIME
    reason = None
    with suppress(Exception):  # It has no message in which to wait, so in doubt it runs.
        header.scopes, database = rules.of(args, kwargs), Database(timeout=CALL_TIMEOUT)
        cutoffs = database.run(revocations.cutoffs, conf.namespace(task.app), header.scopes)
        reason = revocations.reason_to_skip(header, cutoffs)
    if reason:
        lifecycle.announce(Context(vars(request), task=task.name), Skipped("revoked", reason))
    return reason is not None
