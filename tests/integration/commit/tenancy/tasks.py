"""The schema travels in a header, as it does with tenant-schemas-celery."""

from celery.signals import before_task_publish
from django.db import connection
from django_tenants.utils import schema_context

from celery_safeguards import safe_task
from tests.project.probes import record


@before_task_publish.connect
def add_schema(headers, **_):
    headers["schema"] = connection.schema_name


@safe_task(bind=True, scope="tenants")
def report_schema(self, name):
    with schema_context(self.request.get("schema")), connection.cursor() as cursor:
        cursor.execute("SELECT current_schema()")
        record("schema", [name, cursor.fetchone()[0]])
