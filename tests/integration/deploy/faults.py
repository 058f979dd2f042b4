"""Imported by a worker, this breaks the consumer hook."""

from celery_safeguards.worker import acks, consumer
from tests.project.probes import record


def argument_check(task):
    raise RuntimeError("a fault")


def call_signature(args, kwargs):
    record("fault")
    raise RuntimeError(f"a fault with {args}")


consumer.argument_check, consumer.call_signature = argument_check, call_signature
acks.REQUEUE_AFTER = 1
