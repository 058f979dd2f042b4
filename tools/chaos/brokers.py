"""The two brokers: how to reach each, whether it is empty, and what Celery dropped from it."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from kombu import Connection

from tests.support.servers import RabbitMQ, Redis

QUEUES = ("celery", "fast", "slow")
#: Seconds. Celery's own hour is cut short once the load has ended.
VISIBILITY_TIMEOUT = 5


class ChaosRabbitMQ(RabbitMQ):
    def ready_messages(self) -> int:
        return sum(queue.message_count for queue in self._queues())

    def is_empty_of_workers(self) -> bool:
        return not any(queue.consumer_count for queue in self._queues())

    def redeliver_abandoned(self) -> None:
        """RabbitMQ does so by itself."""

    def dropped_calls(self) -> set[str]:
        return set()  # It keeps a message until the ack.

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
        options = {"visibility_timeout": VISIBILITY_TIMEOUT, "unacked_mutex_expire": 5}
        with Connection(self.url, transport_options=options) as connection:
            connection.default_channel.qos.restore_visible(num=10_000, interval=1)

    def dropped_calls(self) -> set[str]:
        """kombu pops a message, and then registers it as unacked. A fault between loses it.

        The append-only file does not say what a pop returned, so it is replayed to find out.
        """
        popped: dict[str, str] = {}
        commands = self._journal()
        with self.client() as client:
            pipeline = client.pipeline(transaction=False)
            while batch := list(islice(commands, 5000)):
                pipeline.execute_command("SELECT", 1)
                for command in batch:
                    pipeline.execute_command(command[0].decode(), *command[1:])
                for command, reply in zip(batch, pipeline.execute()[1:], strict=True):
                    if command[0] == b"RPOP" and len(command) == 2 and reply:
                        message = json.loads(reply)
                        if call := message["headers"].get("chaos"):  # Not the answer to a ping.
                            popped[message["properties"]["delivery_tag"]] = call["call"]
                    elif command[:2] == [b"HSET", b"unacked"]:
                        popped.pop(command[2].decode(), None)
        return set(popped.values())

    def _journal(self) -> Iterator[list[bytes]]:
        with self.client() as client:
            client.config_set("appendonly", "no")
        for path in sorted(self.directory.rglob("*.aof")):
            for name, *arguments in _commands_in(path):
                if name.upper() not in (b"SELECT", b"MULTI", b"EXEC", b"ZADD", b"ZREM"):
                    yield [name.upper(), *arguments]

    def _arguments(self) -> list[object]:
        # Never rewritten, so that the file is the whole history.
        durable = ["--appendfsync", "always", "--auto-aof-rewrite-percentage", 0]
        return [*super()._arguments(), *durable]


def _commands_in(path: Path) -> Iterator[list[bytes]]:
    with path.open("rb") as file:
        while count := file.readline():
            yield [file.read(int(file.readline()[1:]) + 2)[:-2] for _ in range(int(count[1:]))]


BROKERS = {"redis": ChaosRedis, "rabbitmq": ChaosRabbitMQ}
