"""Celery's look-ups of its own settings are half of what it costs to build a message.

Each misses in Django's settings under four spellings first. So, only while we record a message,
the few that Celery reads for it are plain attributes of `app.conf`.
"""

from time import monotonic
from typing import Any, NamedTuple

from celery import Celery
from django.core.signals import setting_changed
from django.dispatch import receiver

NAMES = (
    "broker_pool_acquire_timeout",
    "task_always_eager",
    "task_default_queue",
    "task_repr_maxlevels",
    "task_send_sent_event",
)
#: Seconds until we notice a change that was made through neither `app.conf` nor Django's tests.
TRUSTED_FOR = 1


class _Reading(NamedTuple):
    values: dict[str, Any]
    changes: dict[str, Any]
    expires: float


_readings: dict[Celery, _Reading] = {}


def lend(app: Celery) -> None:
    conf, reading = app.conf, _readings.get(app)
    if reading is None or reading.expires < monotonic() or reading.changes != conf.changes:
        values = {name: conf[name] for name in NAMES if name in conf}
        reading = _readings[app] = _Reading(values, dict(conf.changes), monotonic() + TRUSTED_FOR)
    vars(conf).update(reading.values)


def take_back(app: Celery) -> None:
    attributes = vars(app.conf)
    for name in NAMES:
        attributes.pop(name, None)


@receiver(setting_changed)
def _forget(**_: Any) -> None:
    _readings.clear()
