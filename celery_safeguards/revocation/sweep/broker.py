"""The sweep's own connection to the broker."""

from kombu import Connection

from celery_safeguards.compat.redis import is_kombu_redis
from celery_safeguards.utils.protocols import App

#: Where the user has set none. With kombu's own defaults, a Redis that hangs is waited for forever.
DEFAULT_TIMEOUTS = {"socket_timeout": 10, "socket_connect_timeout": 10}


class Busy(Exception):
    """Another sweep is at work on long queues, or has stopped while it had one."""


def connect(app: App) -> Connection:
    """It opens at first use."""
    broker = app.connection_for_write()
    if is_kombu_redis(broker):
        options = {**DEFAULT_TIMEOUTS, "max_retries": 1, **broker.transport_options}
        # Sentinels share the time-outs above only if they have no options of their own.
        if (sentinel := options.get("sentinel_kwargs")) is not None:
            options["sentinel_kwargs"] = {**DEFAULT_TIMEOUTS, **sentinel}
        broker.transport_options = options
    return broker
