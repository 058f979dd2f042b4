"""Whether a deploy is over: nothing is parked, and nothing is on its way to be parked again.

A parked task leaves the table at each requeue, and can sit in a long queue before an old worker
parks it again. So an empty table counts only while no queue could be hiding one.
"""

import json
from contextlib import suppress
from time import monotonic

from kombu.exceptions import ChannelError

from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.rows import State, parked_calls
from celery_safeguards.operations import search
from celery_safeguards.operations.formatting import counted
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.storage import Storage, broker_connection, load_tasks
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import describe
from celery_safeguards.worker.capabilities import parameters_of

#: Seconds for which all must stay clear: a task that a worker has just taken is not visible.
QUIET_FOR = 3
_ROUTING_OPTIONS = ("queue", "exchange", "routing_key")


class DeployCheck:
    def __init__(self, storage: Storage, namespace: str | None) -> None:
        self._storage, self._namespace = storage, namespace
        #: Each (task, queue, call signature) of ours that has been seen parked.
        self._seen: set[tuple[str, str, str]] = set()
        self._released = _routed_tasks(storage.app)
        self._failed_before = self._count(State.FAILED)
        self._clear_since: float | None = None

    def obstacle(self) -> str | None:
        """What there is still to wait for. Call it again and again."""
        clear_since, self._clear_since = self._clear_since, None
        if parked := self._count(State.PARKED):
            for database in self._storage.databases.values():
                self._seen.update(database.run(parked_calls, self._storage.namespace))
            return f"{counted(parked, 'message')} parked"
        if self._namespace in (None, self._storage.namespace) and (
            suspect := self._suspect_queue()
        ):
            return suspect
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
        selection = Selection(
            self._namespace,
            [state],
            without_lost=state == State.FAILED,
            without=self._storage.left_origins,
        )
        return search.total(search.groups(self._storage, selection))

    def _suspect_queue(self) -> str | None:
        """Describe a queue that may hold a task which one of its workers would park."""
        live = [
            relay.capabilities
            for relay in search.live_relays(self._storage, self._storage.namespace)
        ]
        suspects = {}
        for task, (queue, parameters) in self._released.items():
            if any(queue in each.queues and _differs(each, task, parameters) for each in live):
                suspects[queue] = task
        for task, queue, call in self._seen:
            can_run = [each.can_run(task, queue, call) for each in live if queue in each.queues]
            if not can_run or not all(can_run):
                suspects[queue] = task
        for queue, task in suspects.items():
            try:
                length = _queue_length(self._storage.app, queue)
            except Exception as error:
                return f"queue {queue} cannot be read ({describe(error)})"
            if length:
                return (
                    f"queue {queue} holds {counted(length, 'message')}, and not all of its "
                    f"workers are there and able to run {task}"
                )
        return None


def _differs(worker: Capabilities, task: str, parameters: object) -> bool:
    """Whether a worker lacks one of this release's tasks, or has it with another signature."""
    if task not in worker.tasks:
        return True
    theirs = worker.tasks[task]
    return None not in (theirs, parameters) and json.dumps(theirs) != json.dumps(parameters)


def _routed_tasks(app: App) -> dict[str, tuple[str, object]]:
    """This release's tasks, each with the queue that it goes to by default, and its parameters."""
    load_tasks(app)
    routed: dict[str, tuple[str, object]] = {}
    for name, task in app.tasks.items():
        with suppress(Exception):  # A router may need the arguments.
            route = app.amqp.router.route(
                {key: getattr(task, key, None) for key in _ROUTING_OPTIONS}, name, (), {}, task
            )
            routed[name] = route["queue"].name, parameters_of(task)
    return routed


def _queue_length(app: App, queue: str) -> int:
    with broker_connection(app) as connection:
        try:
            return int(connection.default_channel.queue_declare(queue, passive=True).message_count)
        except ChannelError:  # Redis has no key for an empty queue.
            return 0
