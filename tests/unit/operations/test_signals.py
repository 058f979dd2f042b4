import asyncio
import functools

import pytest

from celery_safeguards.signals import Event


@pytest.mark.corner
def test_no_kind_of_failing_receiver_stops_the_event_or_the_other_receivers(caplog):
    def fail(text, **_):
        raise RuntimeError(text)

    async def asynchronous(**_):
        heard.append("async")

    async def on_an_event_loop():
        event.emit("task")

    event, heard = Event(), []
    event.connect(functools.partial(fail, "a partial has no name"), weak=False)
    event.connect(lambda **_: heard.append("sync"), weak=False)
    event.connect(asynchronous)
    event.emit("task")
    assert heard == ["sync", "async"]
    assert "a partial has no name" in caplog.text
    asyncio.run(on_an_event_loop())
    assert heard == ["sync", "async", "sync"]
    assert "Could not call the receivers" in caplog.text


def test_a_receiver_can_ask_for_one_task_by_name():
    def receive(sender, **_):
        heard.append(sender)

    event, heard = Event(), []
    event.connect(receive, sender="shop.bill")
    for name in (b"shop.bill", b"shop.ship"):
        event.emit(name.decode())
    assert event.disconnect(receive, sender=b"shop.bill".decode())
    event.emit("shop.bill")
    assert heard == ["shop.bill"]
