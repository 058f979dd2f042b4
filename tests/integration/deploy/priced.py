"""A release that passes a task an argument of a new type."""

from dataclasses import dataclass

from kombu.utils.json import register_type

from celery_safeguards import safe_task
from tests.project.config import config
from tests.project.probes import RELEASE, record


@safe_task(name="charge")
def charge(price):
    record("charged", price.cents)


if RELEASE == "new" and config.directory:  # Not in pytest's own process.

    @dataclass
    class Price:
        cents: int

    register_type(Price, "price", lambda price: price.cents, Price)
