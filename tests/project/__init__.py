"""A Django and Celery project that each test configures; see `config`."""

from tests.project.celery import app

__all__ = ["app"]
