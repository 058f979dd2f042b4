"""Imported by a worker, this puts a gate at each step between a delivery and its ack."""

from threading import current_thread

from celery.signals import worker_shutdown

from celery_safeguards.db import sql
from celery_safeguards.worker.acks import Acks
from celery_safeguards.worker.parking import Parker
from tests.project.probes import pause_at, record

_execute, _ack_soon, _stop = sql.execute, Acks.ack_soon, Parker.stop


def execute(connection, statement, params=()):
    verb = statement.split()[0]
    if verb not in ("BEGIN", "COMMIT") or "of tasks" not in current_thread().name:
        return _execute(connection, statement, params)
    pause_at(f"before {verb}")
    count = _execute(connection, statement, params)
    pause_at(f"after {verb}")
    return count


def ack_soon(acks, deliveries):
    if deliveries := list(deliveries):
        pause_at("before ack")
    _ack_soon(acks, deliveries)


def stop(parker):
    record("stopping")
    _stop(parker)
    record("stopped")


@worker_shutdown.connect
def _exit(**_):
    pause_at("exit")


sql.execute, Acks.ack_soon, Parker.stop = execute, ack_soon, stop
