"""Finishing the sweep of a process that died, so that no result stays PENDING.

Every worker imports this module. The rest of the sweep, and redis-py, are imported only on Redis.
"""

from math import inf
from time import monotonic

from kombu.exceptions import OperationalError

from celery_safeguards.compat.redis import is_kombu_redis
from celery_safeguards.revocation.sweep.broker import connect
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.threads import Background

#: Seconds between checks for a sweep that has begun and not ended.
POLL_EVERY = 30
#: Seconds between checks of a sweep whose process is still alive.
WATCH_EVERY = 3
#: `finish` returns after about this many seconds, so that its worker can stop.
WORK_FOR = 1


class Recovery:
    """It has a thread only while there is a sweep to finish."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._thread: Background | None = None
        self._next_poll = 0.0
        self._is_stopped = False

    def poll_if_due(self) -> None:
        """For a thread that waits for the broker anyway."""
        if monotonic() < self._next_poll:
            return
        self._next_poll = monotonic() + POLL_EVERY
        if has_unfinished(self._app) and not self._is_stopped:
            self._next_poll = inf
            self._thread = Background(self._app, "recovery of sweeps", self._step)
            self._thread.start()

    def _step(self) -> float | None:
        if (pause := finish(self._app)) is None and self._thread:
            self._thread.stop()
            self._next_poll = monotonic() + POLL_EVERY
        return pause

    def stop(self) -> None:
        self._is_stopped = True
        if self._thread:
            self._thread.stop()

    def join(self, timeout: float) -> None:
        if self._thread:
            self._thread.join(timeout)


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
        finalizer = Finalizer(app, broker)
        return 0 if queues.take_over(names, finalizer, monotonic() + WORK_FOR) else WATCH_EVERY
