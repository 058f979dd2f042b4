"""Noting since when a queue that none of our workers reads has had messages.

A tracked task's row tells that of any queue. Nothing else does for the other tasks.
"""

from contextlib import suppress
from time import monotonic

from celery.app.routes import MapRoute

from celery_safeguards import conf
from celery_safeguards.db import observations, workers
from celery_safeguards.db.connections import Database
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span


def routed_queues(app: App) -> list[str]:
    """Where settings and options send this app's tasks. It calls no router: that is users' code."""
    maps = [each for each in app.amqp.routes if isinstance(each, MapRoute)]
    found = set()
    for name, task in list(app.tasks.items()):
        with suppress(Exception):  # Celery reports a route that makes no sense.
            route: dict[str, object] = next(filter(None, (each(name) for each in maps)), {})
            queue = getattr(task, "queue", None) or route.get("queue")
            found.add(str(getattr(queue, "name", queue) or app.conf.task_default_queue))
    return sorted(found)


def is_empty(publisher: Publisher, queue: str) -> bool | None:
    """None if the broker is away, which the next publish reports."""
    with suppress(Exception):
        return publisher.ask(lambda transport: transport.survey(queue)).is_empty
    return None


class UnreadQueues:
    def __init__(self, app: App, publisher: Publisher) -> None:
        self._app, self._namespace, self._publisher = app, conf.namespace(app), publisher
        self._database = Database(background=True)
        self._routed: list[str] | None = None
        self._next_look = monotonic() + observations.LOOK_AT_UNREAD_EVERY

    def note_if_due(self) -> None:
        # On other brokers a look may create the queue, and other workers cannot be asked for.
        if monotonic() < self._next_look or not self._publisher.transport_class.shows_presence:
            return
        self._next_look = monotonic() + observations.LOOK_AT_UNREAD_EVERY
        if self._routed is None:
            self._routed = routed_queues(self._app)
        now, records = self._database.run(workers.read, self._namespace)
        fresh = [each for each in records if now - each.seen_at < span(workers.STALE_AFTER)]
        served = {queue for each in fresh if not each.died_at for queue in each.facts.queues}
        for queue in self._routed:
            if printable(queue) not in served and is_empty(self._publisher, queue) is False:
                self._database.run(observations.note_unread, self._namespace, queue)
