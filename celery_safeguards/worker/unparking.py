"""A worker's call for the parked tasks, in one database, that it can run."""

from collections.abc import Callable

from celery_safeguards import lifecycle
from celery_safeguards.db import rows, schema
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.connections import Database
from celery_safeguards.relay.ownership import Environment


class Unparking:
    def __init__(
        self,
        alias: str,
        environment: Environment,
        capabilities: Callable[[], Capabilities],
        on_release: Callable[[], None],
    ) -> None:
        self._database, self._environment = Database(alias, background=True), environment
        self._read_capabilities, self._on_release = capabilities, on_release
        self._pause = 0.5

    def begin_anew(self) -> None:
        self._pause = 0.5

    def step(self) -> float:
        """Again and again, ever more seldom: a worker that has not yet seen us may park more."""
        if self._database.run(schema.is_ready):
            self._release(self._read_capabilities())
        self._pause *= 2
        return self._pause

    def _release(self, capabilities: Capabilities) -> None:
        namespace = self._environment.namespace
        parked = self._database.run(rows.parked_calls, namespace)
        runnable = [call for call in parked if capabilities.can_run(*call)]
        for origin in self._environment.own_origins(self._database) if runnable else ():
            for call in runnable:
                self._database.run(lifecycle.release_parked, namespace, origin, call)
                self._on_release()
