"""What `status` says when tasks are not taken: a queue with no worker, or a broker that is away."""

import pytest

from celery_safeguards.utils.timestamps import span
from tests.integration.operations import tasks
from tests.support.operations import safeguards
from tests.support.waiting import wait_until

HASTY = "tests.integration.operations.hasty"


def problems(site):
    found = site.run(lambda: safeguards("status", "--json").json["problems"])
    return {each["kind"]: each["text"] for each in found}


@pytest.mark.deployment(tasks=[tasks], celery={"task_routes": {tasks.step.name: "exports"}})
def test_the_queues_that_nobody_reads_are_named(site):
    site.start_worker(pool="solo", queues=["celery"], tasks=[tasks, HASTY])
    site.run(lambda: [tasks.step.delay(), tasks.send.apply_async([1, "Ada"], queue="typo")])
    a_minute_passes = [
        f"UPDATE celery_safeguards_message SET aged_from = aged_from - {span(60)}",
        f"UPDATE celery_safeguards_observation SET at = at - {span(60)} WHERE kind = 'unread'",
    ]
    for statement in a_minute_passes:
        wait_until(lambda statement=statement: site.database.execute(f"{statement} RETURNING id"))

    unread = site.run(lambda: safeguards("status", "--json", "--check", fails=True).json)
    assert list(unread["unread_queues"]) == ["exports", "typo"]

    site.start_worker(pool="solo", queues=["exports", "typo"], bootstep=False)
    wait_until(lambda: not problems(site))


@pytest.mark.deployment(tasks=[tasks], proxied=["broker"], backend=None)
def test_a_broker_outage_is_called_one(site):
    site.start_worker(pool="solo")
    wait_until(lambda: not problems(site))
    site.broker.proxy.refuse()
    wait_until(lambda: not site.database.execute("SELECT 1 FROM celery_safeguards_heartbeat"))
    task_id = site.run(lambda: tasks.send.delay(1, "Ada"))

    def once_its_record_is_fresh():
        found = problems(site)
        return "out of reach of 1 live worker" in found.get("broker", "") and found

    [(kind, text)] = wait_until(once_its_record_is_fresh).items()
    assert kind == "broker"
    assert "does not answer" in text
    [shown] = site.run(lambda: safeguards("show", task_id, "--json").json)
    assert "the broker is away" in shown["next"]
    assert "relay" not in shown["next"]
