"""A transport that says that it is Redis, and keeps its queues under other keys."""

from kombu.transport import redis


class Channel(redis.Channel):
    def _put(self, queue, message, **kwargs):
        super()._put(f"own:{queue}", message)


class Transport(redis.Transport):
    Channel = Channel
