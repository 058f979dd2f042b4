"""Ending many tasks as the worker's check would end each."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from celery import Celery, states
from celery.exceptions import TaskRevokedError
from kombu import Connection

from celery_safeguards import endings
from celery_safeguards.db import starts
from celery_safeguards.db.connections import Database
from celery_safeguards.policy import find_task
from celery_safeguards.revocation.sweep.victims import Victim

# Not their subclasses, which may store results in a way of their own.
# By name, since importing them needs redis-py, which is optional.
_PIPELINED = ("celery.backends.redis.RedisBackend", "celery.backends.redis.SentinelBackend")


class Ending:
    def __init__(
        self, app: Celery, database: Database, broker: Connection, hostname: str | None = None
    ) -> None:
        self._app, self._database, self._broker, self._hostname = app, database, broker, hostname
        self.count = 0

    def end(self, victims: Sequence[Victim], forget: Callable[[int], None]) -> None:
        """`forget` gets each one's place once it has ended: a crash repeats one at most."""
        for name in {victim.request.task for victim in victims}:
            endings.require_backend(self._app, name)
        duplicates = {victim.place for victim in victims if self._is_duplicate(victim)}
        stored = self._store_results([v for v in victims if v.place not in duplicates])
        for victim in victims:
            request, reason = victim.request, victim.reason
            request.hostname = self._hostname
            if victim.place in duplicates:  # The result is the other copy's.
                endings.announce_skip(request, "duplicate", "another copy of it has started")
            else:
                is_stored = victim.place in stored
                endings.skip(
                    self._app, request, "revoked", reason, is_stored=is_stored, events=self._events
                )
            self.count += 1
            forget(victim.place)

    @cached_property
    def _events(self) -> Any:
        return self._app.events.Dispatcher(self._broker, self._hostname, buffer_while_offline=False)

    def _is_duplicate(self, victim: Victim) -> bool:
        once, copy = victim.header.once, victim.header.copy
        return once is not None and not self._database.run(starts.claim, once, copy or 0)

    def _store_results(self, victims: Sequence[Victim]) -> set[int]:
        """Store at once those that can be, and return their places."""
        by_backend = defaultdict(list)
        for victim in victims:
            task = find_task(self._app, victim.request.task)
            backend = (task or self._app).backend
            kind = f"{type(backend).__module__}.{type(backend).__name__}"
            if kind in _PIPELINED and endings.stores_errors(task, victim.request):
                by_backend[backend].append(victim)
        return {place for item in by_backend.items() for place in _store_pipelined(*item)}


def _store_pipelined(backend: Any, victims: Sequence[Victim]) -> list[int]:
    """Celery's own `store_result`, on a twin of the backend that batches reads and writes."""
    keys = [backend.get_key_for_task(victim.request.id) for victim in victims]
    stored = []
    with backend.client.pipeline(transaction=False) as pipeline:

        def write(key: bytes, value: Any) -> None:
            pipeline.set(key, value, ex=backend.expires or None)
            pipeline.publish(key, value)

        twin = object.__new__(type(backend))
        vars(twin).update(vars(backend), set=write)
        twin.get = dict(zip(keys, backend.mget(keys), strict=True)).get
        for victim in victims:
            error = TaskRevokedError(victim.reason)
            with suppress(Exception):  # `skip` will try it alone, and log why it fails.
                twin.store_result(victim.request.id, error, states.REVOKED, request=victim.request)
                stored.append(victim.place)
        pipeline.execute()
    return stored
