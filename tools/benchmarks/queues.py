"""A contender's queue, read without its help."""

import base64
import json
from collections import Counter
from collections.abc import Iterable
from time import monotonic

import kombu
import redis

from tests.support.waiting import TIMEOUT

QUEUE = "celery"
CHUNK = 1000


class WrongResult(Exception):
    """A contender did not do the work that it was timed for."""


def verify(label: str, expected: Iterable[int], found: Iterable[int]) -> None:
    """Each task's first argument is a serial number, and each must turn up exactly once."""
    wanted, got = Counter(expected), Counter(found)
    if wanted != got:
        raise WrongResult(
            f"{label}: of {wanted.total()} tasks, {(wanted - got).total()} are missing, "
            f"and there are {(got - wanted).total()} too many."
        )


class RedisQueue:
    def __init__(self, url: str) -> None:
        self.url = url
        self._redis = redis.Redis.from_url(url, socket_timeout=2 * TIMEOUT)

    def __len__(self) -> int:
        return self._redis.llen(QUEUE)

    def take_all(self) -> list[int]:
        serials: list[int] = []
        while messages := self._redis.rpop(QUEUE, CHUNK):
            serials += map(self._serial, messages)
        return serials

    def watch(self, count: int) -> list[tuple[int, float]]:
        """Wait for messages as a worker does. Returns each one's serial and time of arrival."""
        arrivals = []
        while len(arrivals) < count and (popped := self._redis.brpop(QUEUE, int(TIMEOUT))):
            arrivals.append((popped[1], monotonic()))
        return [(self._serial(message), arrived_at) for message, arrived_at in arrivals]

    def empty_server(self) -> None:
        self._redis.flushall()

    def repeat_first(self, count: int) -> None:
        """Copy a message until the queue has `count`."""
        message = self._redis.lindex(QUEUE, 0)
        while (missing := count - len(self)) > 0:
            self._redis.lpush(QUEUE, *[message] * min(missing, CHUNK))

    def close(self) -> None:
        self._redis.close()

    @staticmethod
    def _serial(message: bytes) -> int:
        return json.loads(base64.b64decode(json.loads(message)["body"]))[0][0]


class RabbitQueue:
    def __init__(self, url: str) -> None:
        self.url = url

    def take_all(self) -> list[int]:
        serials: list[int] = []
        with kombu.Connection(self.url) as connection:
            channel = connection.default_channel
            queued = channel.queue_declare(QUEUE, passive=True).message_count
            channel.basic_consume(
                QUEUE, no_ack=True, callback=lambda got: serials.append(json.loads(got.body)[0][0])
            )
            while len(serials) < queued:
                connection.drain_events(timeout=TIMEOUT)
            # Without confirms, a publisher returns before its last messages are queued.
            try:
                while True:
                    connection.drain_events(timeout=0.1)
            except TimeoutError:
                return serials

    def close(self) -> None:
        pass
