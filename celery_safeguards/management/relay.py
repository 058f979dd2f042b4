"""`safeguards relay`."""

import os
import socket
from argparse import ArgumentParser, Namespace
from functools import partial
from importlib import import_module
from time import sleep

from django.core.management.base import CommandError

from celery_safeguards import conf
from celery_safeguards.compat.celery import current_app
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.pool import close_pools
from celery_safeguards.db.workers import Facts
from celery_safeguards.management import options
from celery_safeguards.management.terminal import Terminal, stop_requests
from celery_safeguards.operations.storage import load_tasks
from celery_safeguards.services import STOP_WITHIN, Services
from celery_safeguards.utils.threads import Job
from celery_safeguards.worker.presence import Presence


def add_relay(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--hostname", type=options.name, help="its name in `status` (default: relay-PID@HOST)")
    add("--metrics-port", type=options.count, metavar="PORT", help="serve Prometheus metrics")
    add("--metrics-address", default="127.0.0.1", metavar="IP", help="(default: 127.0.0.1)")


def relay(terminal: Terminal, parsed: Namespace) -> None:
    """Send stored messages as they fall due, as every worker does, until stopped."""
    app = current_app()
    hostname = parsed.hostname or f"relay-{os.getpid()}@{socket.gethostname()}"
    with stop_requests() as stop:
        load_tasks(app)  # To end an expired task as its options say.
        if parsed.metrics_port is not None:
            _serve_metrics(parsed.metrics_port, parsed.metrics_address)
        nothing = Capabilities()
        presence = Presence(app, hostname, Facts)
        services = Services(app, hostname, lambda: nothing, presence, is_worker=False)
        presence.start(services.environment, on_broker=False)
        services.start()
        try:
            terminal.note(
                f"Relay {hostname} sends the messages of namespace {conf.namespace(app)!r} "
                f"to {services.publisher.url}. Stop it with Ctrl-C or SIGTERM."
            )
            # Not `stop.wait()`: a signal handler that sets the event could wait for its lock.
            while not stop.is_set():
                sleep(0.1)
        finally:
            services.stop()
            Job(partial(presence.leave, is_for_good=True)).start().wait(STOP_WITHIN)
            services.leave_wake_ups()
            close_pools()
    terminal.note("Relay stopped.")


def _serve_metrics(port: int, address: str) -> None:
    try:
        import_module("celery_safeguards.metrics").serve(port, address)
    except (ImportError, OSError, OverflowError) as error:
        raise CommandError(f"Cannot serve metrics on {address}:{port}: {error}") from None
