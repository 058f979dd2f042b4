"""Imported by a worker, this reports what the self-test finds once the worker consumes."""

import os

from celery.signals import worker_ready
from celery.worker.consumer import Consumer
from kombu import Queue

from celery_safeguards.compat.consumer import check
from tests.project.probes import record


@worker_ready.connect
def report(sender, **_):
    record("self-test", check(sender))


def consume_past_the_patch(queue, consumer_tag, callback, no_ack, nowait):
    options = {"queue": queue.name, "consumer_tag": consumer_tag, "callback": callback}
    return type(queue.channel).basic_consume(queue.channel, no_ack=no_ack, **options)


# As if a release of Celery or kombu no longer called what we patch.
if os.environ.get("BYPASS") == "Consumer.create_task_handler":
    stock = Consumer.create_task_handler
    Consumer.create_task_handler = property(stock.__get__, lambda consumer, ours: None)
elif os.environ.get("BYPASS") == "Channel.basic_consume":
    Queue.consume = consume_past_the_patch
