"""Imported by each process, so that each has a broadcast queue of its own."""

from kombu import Queue
from kombu.common import Broadcast

from tests.project import app

app.conf.task_queues = [Queue("celery"), Broadcast("everyone")]
