"""Imported by a worker, this ends the session on which the first result is about to be stored."""

from django.db import connection
from django_celery_results.managers import TaskResultManager

from tests.project.probes import record

stock = TaskResultManager.store_result


def cut_and_store(*args, **kwargs):
    TaskResultManager.store_result = stock
    session, other = connection.cursor().connection, connection.copy()
    other.cursor().execute(f"SELECT pg_terminate_backend({session.info.backend_pid}, 2000)")
    other.close()
    record("cut")
    return stock(*args, **kwargs)


TaskResultManager.store_result = cut_and_store
