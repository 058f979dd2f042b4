"""What the tests of the commit safeguard share."""

import contextlib
import time

from django.db import transaction
from kombu import Queue
from kombu.exceptions import ChannelError

from celery_safeguards.relay.publisher import for_callers
from tests.project import app
from tests.support.databases import STORED
from tests.support.waiting import wait_until

TABLE = "celery_safeguards_message"
#: In seconds, on a loaded machine: for calls that wait for nothing, and for those that wait out
#: one time-out of ours. A process's first call also imports its drivers and logs in.
AT_ONCE, BRIEFLY = 4, 15


@contextlib.contextmanager
def rolled_back(using=None):
    with transaction.atomic(using):
        yield
        transaction.set_rollback(True, using)


def seconds_for(function, *args):
    started = time.monotonic()
    function(*args)
    return time.monotonic() - started


def commit_call(task, *args, **options):
    with transaction.atomic():
        return task.apply_async(args, **options)


@contextlib.contextmanager
def left_to_the_relay():
    """The caller finds the broker away, and so leaves its rows behind, due at once."""
    publisher = for_callers(app)
    publisher.outage = ConnectionError()
    try:
        yield
    finally:
        publisher.outage = None


def relay_until_idle():
    """Be the relay, in a producer."""
    from celery_safeguards.relay.loop import Relay  # Stock producers lack its models.

    relay = Relay(app, "default", for_callers(app))
    while relay.step() == 0:
        pass


def wait_for_a_relay(site):
    """Until then, a caller holds no task."""
    wait_until(lambda: site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat"))


def rows(site, columns="state", alias="default"):
    found = site.database.execute(f"SELECT {columns} FROM {STORED} ORDER BY id", alias)
    return [row if "," in columns else row[0] for row in found]


def end_leases(site):
    """Skip the wait for a dead publisher's lease."""
    site.database.execute(f"UPDATE {TABLE} SET due_at = 0 WHERE owner IS NOT NULL")


def take_all(client, queue="celery"):
    """Empty a queue, and return its messages."""
    messages = []
    with client.connection_for_write() as connection, contextlib.suppress(ChannelError):
        bound = Queue(queue)(connection.default_channel)
        while message := bound.get(no_ack=True, accept=["json", "msgpack", "pickle", "yaml"]):
            messages.append(message)
    return messages


def queued(site, queue="celery"):
    """Empty a queue, and return the first argument of each of its tasks."""
    return [message.payload[0][0] for message in take_all(site.client.app, queue)]


def all_that_ran(site):
    """The sorted values, once the table and the queue have drained. It takes one worker."""
    wait_until(lambda: set(rows(site)) <= {"failed"}, show=lambda: rows(site, "state, reason"))
    last = site.client.send_task("note")
    site.ledger.wait_for("note", task_id=last)
    return sorted(site.ledger.values("ran"))


def restore(source, target, alias="default"):
    server, name = target.database.server, target.database.names[alias]
    if hasattr(server, "drop_database"):
        server.drop_database(name)
    server.create_database(name, template=source.database.names["default"])


def on_database_of(site):
    return {"database_settings": {"NAME": site.database.names["default"]}}
