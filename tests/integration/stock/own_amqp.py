"""Two `amqp_cls` that do not publish through the producer that they are given."""

from celery.app.amqp import AMQP
from kombu import Producer

from tests.project.probes import record


class OwnProducer(AMQP):
    def send_task_message(self, producer, name, message, **options):
        with self.app.connection_for_write() as connection:
            return self._create_task_sender()(Producer(connection), name, message, **options)


class NoKombu(AMQP):
    def send_task_message(self, producer, name, message, **options):
        record("escaped", name)
