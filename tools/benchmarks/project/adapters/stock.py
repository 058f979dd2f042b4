from celery import group
from django.db import transaction

from tools.benchmarks.project.tasks import plain


def send_group(serials: range) -> None:
    transaction.on_commit(group([plain.s(serial) for serial in serials]).delay)


SENDERS = {"task": plain.delay_on_commit, "undecorated": plain.delay}


def waiting() -> int:
    return 0
