import pytest
from kombu import Connection

from tools.chaos.brokers import ChaosRedis


@pytest.mark.redis
def test_only_a_message_that_was_popped_and_never_registered_counts_as_dropped():
    with ChaosRedis() as redis, Connection(redis.url) as connection:
        queue = connection.SimpleQueue("fast")
        for call in ("taken", "dropped", "removed"):
            queue.put({}, headers={"chaos": {"call": call}})
        connection.default_channel.basic_get("fast").ack()
        redis.client().brpop("fast")
        redis.client().delete("fast")

        assert redis.dropped_calls() == {"dropped"}
