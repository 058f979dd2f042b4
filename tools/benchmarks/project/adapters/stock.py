from celery import group, shared_task
from django.db import transaction

from tools.benchmarks.project import starts
from tools.benchmarks.project.tasks import plain

noted = shared_task(name="noted")(starts.note)


def send_group(serials: range) -> None:
    transaction.on_commit(group([plain.s(serial) for serial in serials]).delay)


SENDERS = {
    "task": plain.delay_on_commit,
    "undecorated": plain.delay,
    "noted": noted.delay_on_commit,
}


def waiting() -> int:
    return 0


def unfinished() -> int:
    return 0
