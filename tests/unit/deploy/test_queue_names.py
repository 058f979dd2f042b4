"""A message does not say which queue it came from, and its claim depends on that."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from celery_safeguards.compat.consumer import wrap_task_handler


def test_two_threads_that_receive_at_once_each_know_their_queue():
    callbacks, seen = {}, {}
    channel = SimpleNamespace(
        basic_consume=lambda queue, callback: callbacks.update({queue: callback})
    )
    consumer = SimpleNamespace(
        task_consumer=SimpleNamespace(channel=channel), create_task_handler=lambda: None
    )
    wrap_task_handler(consumer, lambda stock: seen.__setitem__)
    handle = consumer.create_task_handler()

    def overtaken(message):
        with ThreadPoolExecutor() as threads:
            threads.submit(callbacks["fast"], "second").result()
        handle(message)

    channel.basic_consume("slow", callback=overtaken)
    channel.basic_consume("fast", callback=handle)
    callbacks["slow"]("first")
    assert seen == {"first": "slow", "second": "fast"}
