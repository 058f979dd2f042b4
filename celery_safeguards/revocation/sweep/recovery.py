"""Finishing the sweep of a process that died, so that no result stays PENDING."""

from time import monotonic

from celery import Celery

from celery_safeguards.db import connections
from celery_safeguards.revocation.sweep import broker
from celery_safeguards.revocation.sweep.ending import Ending

LOOK_EVERY = 30
WATCH_EVERY = 3
LONGEST_TURN = 1


class Recovery:
    def __init__(self, app: Celery) -> None:
        self._app = app

    def turn(self) -> float | None:
        with broker.connect(self._app) as connection:
            if not broker.is_redis(connection):
                return None
            ending = Ending(self._app, connections.Database(background=True), connection)
            queues = broker.redis_queues(self._app, connection, ending)
            if not (names := queues.unfinished()):
                return LOOK_EVERY
            return 0 if queues.recover(names, monotonic() + LONGEST_TURN) else WATCH_EVERY
