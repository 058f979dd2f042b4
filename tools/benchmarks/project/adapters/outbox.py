import logging
import threading
from functools import cache
from math import ceil

import structlog
from django.conf import settings
from django_celery_outbox.models import CeleryOutbox
from django_celery_outbox.relay import Relay, RelayConfig

from tests.project.celery import app
from tools.benchmarks.project.tasks import plain

# Like the others, it logs only warnings.
structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))

SENDERS = {"task": plain.delay}


def waiting() -> int:
    return CeleryOutbox.objects.count()


def relay(count: int) -> None:
    for _ in range(ceil(count / settings.RELAY_BATCH_SIZE)):
        _relay(idle_time=0)._processing()


def relay_in_background() -> None:
    """The loop of `manage.py celery_outbox_relay`, with its default pause."""

    def loop() -> None:
        while True:
            _relay()._processing()

    threading.Thread(target=loop, daemon=True).start()


@cache
def _relay(**options: float) -> Relay:
    return Relay(app, RelayConfig.init(batch_size=settings.RELAY_BATCH_SIZE, **options))
