"""Tasks that report what a project's own classes did to them."""

from celery_safeguards import safe_task
from tests.integration.commit.own_classes import Base
from tests.project.probes import record


def report(task, value):
    record("headers", [task.request.get("label"), task.request.get("amqp_cls")])


with_task_cls = safe_task(bind=True, name="with_task_cls", scope="all")(report)
with_base = safe_task(bind=True, name="with_base", scope="all", base=Base)(report)
