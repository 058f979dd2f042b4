"""Mistakes and failures, told and undone from the command line, beside a real worker."""

import pytest
from celery import chain
from django.db import transaction

from tests.integration.operations import undo_tasks as tasks
from tests.integration.tracking.helpers import wait_for_states
from tests.support.operations import safeguards

pytestmark = pytest.mark.deployment(tasks=[tasks])


def test_a_revoked_chain_and_errored_tasks_are_brought_back(site):
    def run(*words):
        return site.run(lambda: safeguards(*words).out)

    def show(task_id):
        [shown] = site.run(lambda: safeguards("show", task_id[:8].upper(), "--json").json)
        return shown

    worker = site.start_worker()
    run("pause", "customer:43")

    @site.run
    def ids():
        with transaction.atomic():
            last = chain(tasks.step.si(43, "first"), tasks.step.si(43, "second")).delay()
        return last.parent.id, last.id

    wait_for_states(site, paused=1)
    assert "until scope 'customer:43' is resumed" in show(ids[0])["next"]
    assert "covers 1 task" in run("revoke", "customer:43", "--forever")
    site.client.wait_for_state(ids[1], "REVOKED")
    wait_for_states(site, revoked=1)
    run("resume", "customer:43")
    assert "It has skipped 1 task" in run("unrevoke", "customer:43")
    assert "Replayed 1 message" in run("replay", "--skipped-by", "customer:43")
    wait_for_states(site, succeeded=2)
    assert site.ledger.values("step") == ["first", "second"]
    assert [site.client.app.backend.get_task_meta(i, cache=False)["status"] for i in ids] == [
        "SUCCESS"
    ] * 2
    first = show(ids[0])
    assert {"Called", "Committed", "Paused", "Queued", "Started", "Ended"} <= first["story"].keys()
    assert [each["action"] for each in first["history"]] == ["replay"]
    assert show(ids[1])["parent_id"] == ids[0]

    mended = site.directory / "mended"
    path = str(mended)
    bills = site.run(lambda: [tasks.bill.delay(customer, path).id for customer in range(3)])
    wait_for_states(site, succeeded=2, errored=3)
    story = show(bills[0])["story"]
    assert (story["Tries"], story["Worker"]) == ("3", worker.hostname())
    assert "FileNotFoundError" in story["Last try"] and "Parent" not in story
    assert path not in run("show", bills[0])
    assert f"directory: '{path}'" in run("show", bills[0], "--arguments")

    mended.touch()
    run("replay", bills[0])
    wait_for_states(site, succeeded=3, errored=2)
    run("replay", "--state", "errored", "--task", tasks.bill.name, "--since", "1h ago")
    wait_for_states(site, succeeded=5)
    assert sorted(site.ledger.values("billed")) == [0, 1, 2]
