"""RabbitMQ closes the channel of a worker that holds a message for too long."""

import pytest

from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import send, started, wait_for_states

pytestmark = pytest.mark.deployment(tasks=[tasks], broker="rabbitmq")


def set_timeouts(server, consumer, tick):
    settings = {"consumer_timeout": consumer, "channel_tick_interval": tick}
    calls = ", ".join(f"application:set_env(rabbit, {k}, {v})" for k, v in settings.items())
    server._run("rabbitmqctl", "eval", f"{calls}.")


def test_the_worker_goes_on_and_each_task_starts_once(site, request):
    request.addfinalizer(lambda: set_timeouts(site.broker.server, 1_800_000, 60_000))
    set_timeouts(site.broker.server, 1000, 500)
    worker = site.start_worker()
    with site.hold("work"):
        send(site, "late", "running")
        send(site, "plain", "behind")
        worker.wait_for_log("Connected to", count=2)
    wait_for_states(site, succeeded=2)
    assert worker.running and started(site) == ["running", "behind"]
