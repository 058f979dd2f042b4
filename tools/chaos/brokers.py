"""The two brokers: whether each is empty, and how Redis loses its data."""

import re
import shutil

from kombu import Connection

from tests.support.ports import is_listening
from tests.support.servers import RabbitMQ, Redis
from tests.support.waiting import wait_until
from tools.chaos.evidence import QUEUES

#: Seconds. Celery's own hour is cut short once the table has drained.
VISIBILITY_TIMEOUT = 5


class ChaosRabbitMQ(RabbitMQ):
    def ready_messages(self) -> int:
        return sum(queue.message_count for queue in self._queues())

    def is_empty_of_workers(self) -> bool:
        return not any(queue.consumer_count for queue in self._queues())

    def redeliver_abandoned(self) -> None:
        """RabbitMQ does so by itself."""

    def _initialize(self) -> None:
        """With no management plugin, which would slow each of its many starts."""
        super()._initialize()
        (self.directory / "enabled_plugins").unlink()
        settings = self.directory / "rabbitmq.conf"
        settings.write_text(re.sub(r"management\..*\n", "", settings.read_text()))

    def _is_ready(self) -> bool:
        return is_listening(self.port)

    def _queues(self) -> list:
        with Connection(self.url) as connection:
            declare = connection.default_channel.queue_declare
            return [declare(name, durable=True, auto_delete=False) for name in QUEUES]


class ChaosRedis(Redis):
    def __init__(self) -> None:
        super().__init__(append_only=True)

    def ready_messages(self) -> int:
        """Also those that a worker has taken and not acknowledged."""
        with self.client() as client:
            return sum(map(client.llen, QUEUES)) + client.hlen("unacked")

    def is_empty_of_workers(self) -> bool:
        return True

    def redeliver_abandoned(self) -> None:
        with self.client() as client:
            if any(map(client.llen, QUEUES)):
                return  # Each retry that waits for the backlog would be multiplied.
        # A killed worker may have left the usual mutex taken.
        options = {"visibility_timeout": VISIBILITY_TIMEOUT, "unacked_mutex_key": "chaos"}
        with Connection(self.url, transport_options=options) as connection:
            connection.default_channel.qos.restore_visible(num=10_000, interval=1)

    def flush(self) -> None:
        with self.client() as client:
            client.flushall()

    def kill_and_wipe(self) -> None:
        self.kill()
        shutil.rmtree(self.directory / "appendonlydir")

    def follow(self, port: int) -> None:
        with self.client() as client:
            client.replicaof(self.host, port)
            wait_until(lambda: client.info("replication")["master_link_status"] == "up")
            # Until then, a kill would lose what the next fault is not meant to.
            busy = ("aof_rewrite_in_progress", "aof_rewrite_scheduled")
            wait_until(lambda: not any(map(client.info("persistence").get, busy)))

    def promote(self) -> None:
        with self.client() as client:
            client.replicaof("NO", "ONE")

    def _arguments(self) -> list[object]:
        # Each write reaches the system before its answer, which is enough for a kill -9.
        return [*super()._arguments(), "--appendfsync", "no", "--repl-diskless-sync-delay", 0]


BROKERS = {"redis": ChaosRedis, "rabbitmq": ChaosRabbitMQ}
