"""The sweep's own connection to the broker, and the queues that it knows there."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from celery import Celery
from kombu import Connection

from celery_safeguards import conf
from celery_safeguards.db import heartbeats, sql
from celery_safeguards.revocation.sweep.ending import Ending
from celery_safeguards.worker.capabilities import Capabilities

if TYPE_CHECKING:
    from celery_safeguards.revocation.sweep.queues import RedisQueues

TIMEOUT = 10


def connect(app: Celery) -> Connection:
    broker = app.connection_for_write()
    if is_redis(broker):
        timeouts = timeout_options(broker, TIMEOUT)
        broker.transport_options = {**broker.transport_options, **timeouts, "max_retries": 1}
    return broker


def is_redis(broker: Connection) -> bool:
    return bool(broker.get_transport_cls().driver_type == "redis")


def redis_queues(app: Celery, broker: Connection, ending: Ending) -> "RedisQueues":
    from celery_safeguards.revocation.sweep.queues import RedisQueues  # redis-py is optional.

    return RedisQueues(app, broker, ending)


def known_work(connection: sql.Connection, app: Celery) -> tuple[list[str], set[str]]:
    """The queues and the task names of the app, of its routes, and of its live workers."""
    names = {*app.tasks, *conf.settings().renamed, *conf.settings().retired}
    queues: list[Any] = [app.conf.task_default_queue, *app.amqp.queues]
    for name, task in list(app.tasks.items()):
        queues.append(getattr(task, "queue", None))
        # Not `route`, which would add the queue to those that this worker reads.
        with suppress(Exception):  # A router may need arguments.
            route = app.amqp.router.lookup_route(name, (), {}, {}, task)
            queues.append(route if isinstance(route, str) else route["queue"])
    if workers := heartbeats.alive(connection, conf.namespace(app)):
        for worker in map(Capabilities.load, heartbeats.capabilities(connection, workers).values()):
            queues += worker.queues
            names.update(worker.tasks)
    return sorted({getattr(queue, "name", queue) for queue in queues if queue}), names


def timeout_options(connection: Connection, timeout: float) -> dict[str, object]:
    options: dict[str, object] = {"socket_timeout": timeout, "socket_connect_timeout": timeout}
    # Sentinels get these only if they have no options of their own.
    if (own := connection.transport_options.get("sentinel_kwargs")) is not None:
        options["sentinel_kwargs"] = {**own, **options}
    return options
