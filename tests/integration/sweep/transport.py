"""A transport that says it is Redis, but has a channel of its own."""

from kombu.transport import redis


class Transport(redis.Transport):
    class Channel(redis.Channel):
        pass
