"""Finishing the sweep of a process that died, so that no result stays PENDING.

Every worker imports this module. The rest of the sweep, and redis-py, are imported only on Redis.
"""

from time import monotonic

from kombu.exceptions import OperationalError

from celery_safeguards.compat.consumer import is_kombu_redis
from celery_safeguards.db import connections
from celery_safeguards.revocation.sweep.broker import connect
from celery_safeguards.utils.protocols import App

#: Seconds between calls of `has_unfinished`.
LOOK_EVERY = 30
#: Seconds between looks at a sweep whose process is still alive.
WATCH_EVERY = 3
#: `finish` returns after about this many seconds, so that its worker can stop.
WORK_FOR = 1


def has_unfinished(app: App) -> bool:
    """Whether a sweep of a Redis queue has begun and not ended. False while Redis is away."""
    with connect(app) as broker:
        if not is_kombu_redis(broker):
            return False
        from celery_safeguards.revocation.sweep.queues import RedisQueues

        try:
            return bool(RedisQueues(app, broker).unfinished())
        except (OperationalError, *broker.connection_errors, *broker.channel_errors):
            return False


def finish(app: App) -> float | None:
    """Do part of an abandoned sweep. Returns the seconds until the next part, or None if done."""
    with connect(app) as broker:
        if not is_kombu_redis(broker):
            return None
        from celery_safeguards.revocation.sweep.messages import Finalizer
        from celery_safeguards.revocation.sweep.queues import RedisQueues

        queues = RedisQueues(app, broker)
        if not (names := queues.unfinished()):
            return None
        finalizer = Finalizer(app, connections.Database(background=True), broker)
        return 0 if queues.take_over(names, finalizer, monotonic() + WORK_FOR) else WATCH_EVERY
