"""Whether anything takes tasks from the broker. A worker need not have a heartbeat to do so."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from celery_safeguards.db import observations, rows, workers
from celery_safeguards.db.rows import State
from celery_safeguards.operations import queries
from celery_safeguards.operations.search import Relay
from celery_safeguards.operations.storage import Storage, ask_broker, broker_connection
from celery_safeguards.relay.publisher import transport_class
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span
from celery_safeguards.worker import census

#: Seconds for which tasks may wait on a queue with no worker.
UNREAD_AFTER = 60
#: A killed worker's record is older than this by the time that its heartbeat has run out.
RECORD_FRESH_FOR = 1.5 * workers.BEAT_EVERY


class Consumers:
    """Of this app's namespace. The broker is asked only what the heartbeats leave open."""

    def __init__(self, storage: Storage, relays: Sequence[Relay]) -> None:
        self._storage = storage
        self._ours = [each.capabilities for each in relays if each.namespace == storage.namespace]
        self._served = {printable(queue) for each in self._ours for queue in each.queues}

    @cached_property
    def cut_off(self) -> int:
        """How many workers are alive, if none has a heartbeat: that ends with its connection."""
        if self._served:
            return 0
        storage = self._storage
        now, records = storage.main.run(workers.read, storage.namespace)
        return sum(
            now - each.seen_at < span(RECORD_FRESH_FOR)
            and storage.owns(storage.main_alias, each.origin) is not False
            for each in records
            if each.facts.queues and not each.facts.is_stopping and each.died_at is None
        )

    def has_no_worker(self) -> bool:
        if self._served or self.cut_off or self._storage.broker_error:
            return False
        with suppress(Exception):  # No answer proves nothing.
            return not self._answering
        return False

    @cached_property
    def unread(self) -> dict[str, int]:
        """Each queue that nobody reads, with the instant since which tasks have waited on it."""
        storage = self._storage
        if storage.broker_error or self.cut_off:
            return {}
        until, waiting = storage.now() - span(UNREAD_AFTER), self._waiting()
        suspects = [queue for queue, since in sorted(waiting.items()) if since <= until]
        if not suspects:
            return {}
        with suppress(Exception):  # The broker has just gone, which the next look will say.
            suspects = ask_broker(lambda: self._with_backlog(suspects))
            return {queue: waiting[queue] for queue in suspects if queue not in self._answering}
        return {}

    def _waiting(self) -> dict[str, int]:
        storage = self._storage
        routed = {queue for each in self._ours for queue in each.routed_queues}
        unserved = [queue for queue in routed if printable(queue) not in self._served]
        found = storage.main.run(observations.unread_since, storage.namespace, unserved)
        left = storage.left_origins
        for database in storage.databases.values():
            queued = database.run(rows.queues_with, storage.namespace, State.QUEUED)
            for queue in set(queued) - self._served:
                if since := database.run(queries.queued_since, storage.namespace, queue, left):
                    found[queue] = min(since, found.get(queue, since))
        return found

    def _with_backlog(self, queues: Sequence[str]) -> list[str]:
        """Those that have messages, and no consumer that the broker knows of."""
        with broker_connection(self._storage.app) as connection:
            surveys = map(transport_class(connection)(connection).survey, queues)
            return [
                queue
                for queue, survey in zip(queues, surveys, strict=True)
                if not (survey.is_empty or survey.consumers)
            ]

    @cached_property
    def _answering(self) -> set[str]:
        """The queues of the workers that answer Celery's remote control."""
        app = self._storage.app
        return set(ask_broker(lambda: census.consumers(app))) if census.can_ask(app) else set()
