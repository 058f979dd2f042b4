"""What a monitor, such as Flower, makes of the events of a task that we ended."""

import pytest
from celery import Celery
from celery.app.task import Context
from celery.exceptions import NotRegistered

from celery_safeguards import lifecycle


@pytest.mark.parametrize(
    ("ending", "state"),
    [
        (lifecycle.EXPIRED, "REVOKED"),
        (lifecycle.Failure(NotRegistered("shop.bill"), "nobody could run it"), "FAILURE"),
    ],
)
def test_a_task_that_no_worker_announced_is_listed_by_its_name(ending, state):
    app = Celery(broker="memory://", set_as_current=False, fixups=[])
    monitor = app.events.State()
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": monitor.event})
        with receiver.consumer_context(wakeup=False) as (listening, _, _):
            request = Context(id="an-id", task="shop.bill", args=["a secret"], hostname="w@host")
            lifecycle.finalize(app, request, ending)
            listening.drain_events(timeout=5)

    [task] = monitor.tasks_by_type["shop.bill"]
    assert (task.uuid, task.name, task.state) == ("an-id", "shop.bill", state)
    assert "a secret" not in str(task.as_dict())
