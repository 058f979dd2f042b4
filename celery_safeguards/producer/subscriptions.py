"""Listening for a task's states from just before it is published, as stock Celery does.

Celery subscribes at the call, and waits there for a Redis that is down. We do it on a thread.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from celery_safeguards.compat.celery import may_wait_for_results
from celery_safeguards.relay.publisher import ANSWER_WITHIN, Publisher
from celery_safeguards.utils.protocols import Result
from celery_safeguards.utils.threads import Job, PerProcess


@dataclass
class _Outage:
    #: A subscription that has outlasted its caller's wait.
    overdue: Job[None] | None = None
    #: A result unsubscribes when it is collected, which would wait for a Redis that is down.
    kept: list[Result] = field(default_factory=list)


_outage: PerProcess[_Outage] = PerProcess(_Outage)


@contextmanager
def subscribed(results: Sequence[Result], publisher: Publisher) -> Iterator[None]:
    """Around the publishing of these results' tasks."""
    outage = _outage()
    is_away = publisher.outage or (outage.overdue and outage.overdue.is_running)
    if not results or is_away or not may_wait_for_results():
        yield
        return
    if not (job := Job(partial(_subscribe, results, outage)).start()).wait(ANSWER_WITHIN):
        outage.overdue = job
    try:
        yield
    finally:
        if publisher.outage:
            outage.kept += results


def _subscribe(results: Sequence[Result], outage: _Outage) -> None:
    try:
        for result in results:
            result.backend.on_task_call(None, result.id)
    except Exception:
        outage.kept += results  # `get` subscribes too, and reports the error.
    else:
        outage.kept.clear()
