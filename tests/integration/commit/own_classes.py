"""A project's own Celery classes."""

from celery import Task
from celery.app.amqp import AMQP

from tests.project.probes import record


class Labelling(Task):
    label = "task_cls"

    def apply_async(self, args=None, kwargs=None, **options):
        return super().apply_async(args, kwargs, headers={"label": self.label}, **options)

    def before_start(self, task_id, args, kwargs):
        record("before_start", self.label)


class Base(Labelling):
    label = "base"


class Auditing(AMQP):
    def _create_task_sender(self):
        send = super()._create_task_sender()

        def send_task_message(producer, name, message, **options):
            if message.body[0] == ("swallowed",):
                return
            producer.publish([[name]], routing_key="audit")
            message.headers["amqp_cls"] = "seen"
            send(producer, name, message, **options)

        return send_task_message
