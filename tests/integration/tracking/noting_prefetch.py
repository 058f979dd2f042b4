"""Notes each prefetch count that a worker sends to RabbitMQ, and from which thread."""

import threading

from amqp import Channel

from tests.project.probes import record

basic_qos = Channel.basic_qos


def noted(channel, size, count, *args, **kwargs):
    record("prefetch", count, thread=threading.current_thread().name)
    return basic_qos(channel, size, count, *args, **kwargs)


Channel.basic_qos = noted
