"""Whether a deploy has settled: nothing is parked, and nothing is on its way to be parked again.

A parked task leaves the table at each requeue, and can sit in a long queue before an old worker
parks it again. So an empty table counts only while no queue could be hiding one.
"""

import json
from contextlib import suppress
from time import monotonic
from typing import Any

from celery import Celery
from kombu.exceptions import ChannelError

from celery_safeguards import lifecycle
from celery_safeguards.db.rows import State
from celery_safeguards.operations import finding, fleet
from celery_safeguards.operations.places import Places, broker_connection, load_tasks
from celery_safeguards.operations.reports import Selection
from celery_safeguards.operations.wording import counted
from celery_safeguards.utils.text import describe
from celery_safeguards.worker.capabilities import Capabilities, parameters_of

#: Seconds for which all must stay clear: a task that a worker has just taken is in neither place.
QUIET_FOR = 3


class Settling:
    def __init__(self, places: Places, namespace: str | None) -> None:
        self._places, self._namespace = places, namespace
        #: Each (task, queue, shape) of ours that has been seen parked.
        self._seen: set[tuple[str, str, str]] = set()
        self._released = _routed_tasks(places.app)
        self._failed_before = self._count(State.FAILED)
        self._clear_since: float | None = None

    def obstacle(self) -> str | None:
        """What there is still to wait for. Call it again and again."""
        clear_since, self._clear_since = self._clear_since, None
        if parked := self._count(State.PARKED):
            self._seen.update(self._places.main.run(lifecycle.parked_kinds, self._places.namespace))
            return f"{counted(parked, 'message')} parked"
        if self._namespace in (None, self._places.namespace) and (doubt := self._doubt()):
            return doubt
        self._clear_since = monotonic() if clear_since is None else clear_since
        if monotonic() - self._clear_since < QUIET_FOR:
            return "nothing is parked; making sure that none comes back"
        return None

    @property
    def is_clear(self) -> bool:
        return self._clear_since is not None

    def newly_failed(self) -> int:
        return max(self._count(State.FAILED) - self._failed_before, 0)

    def _count(self, state: str) -> int:
        return finding.total(finding.groups(self._places, Selection(self._namespace, [state])))

    def _doubt(self) -> str | None:
        live = [member.capabilities for member in fleet.alive(self._places, self._places.namespace)]
        doubted = {}
        for task, (queue, parameters) in self._released.items():
            if any(queue in each.queues and _differs(each, task, parameters) for each in live):
                doubted[queue] = task
        for task, queue, shape in self._seen:
            verdicts = [each.can_run(task, queue, shape) for each in live if queue in each.queues]
            if not verdicts or not all(verdicts):
                doubted[queue] = task
        for queue, task in doubted.items():
            try:
                length = _queue_length(self._places.app, queue)
            except Exception as error:
                return f"queue {queue} cannot be read ({describe(error)})"
            if length:
                return (
                    f"queue {queue} holds {counted(length, 'message')}, and not all of its "
                    f"workers are there and able to run {task}"
                )
        return None


def _differs(worker: Capabilities, task: str, parameters: Any) -> bool:
    """Whether a worker lacks one of this release's tasks, or has it with another signature."""
    if task not in worker.tasks:
        return True
    theirs = worker.tasks[task]
    return None not in (theirs, parameters) and json.dumps(theirs) != json.dumps(parameters)


def _routed_tasks(app: Celery) -> dict[str, tuple[str, Any]]:
    """This release's tasks, each with the queue that it goes to by default, and its parameters."""
    load_tasks(app)
    routed = {}
    for name, task in app.tasks.items():
        with suppress(Exception):  # A router may need the arguments.
            route = app.amqp.router.route(dict(task._get_exec_options()), name, (), {}, task)
            routed[name] = route["queue"].name, parameters_of(task)
    return routed


def _queue_length(app: Celery, queue: str) -> int:
    with broker_connection(app) as connection:
        try:
            return int(connection.default_channel.queue_declare(queue, passive=True).message_count)
        except ChannelError:  # Redis has no key for an empty queue.
            return 0
