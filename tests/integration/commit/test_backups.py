"""What docs/production.md says of `dumpdata`, and of a backup that is restored in place."""

import pytest
from django.core.management import call_command

from celery_safeguards import revoke
from tests.integration.commit import tasks
from tests.integration.commit.helpers import (
    TABLE,
    commit_call,
    queued,
    relay_until_idle,
    rows,
    wait_for_a_relay,
)

pytestmark = pytest.mark.deployment(tasks=[tasks])


def test_a_dump_is_left_on_staging_and_sent_again_at_home(deploy):
    production, staging = deploy(), deploy()
    dump, clean = (str(production.directory / name) for name in ("dump.json", "clean.json"))

    def sent_when_due(site):
        site.database.execute(f"UPDATE {TABLE} SET due_at = 0 WHERE state = 'held'")
        site.run(relay_until_idle)
        return queued(site)

    worker = production.start_worker(pool="solo")
    wait_for_a_relay(production)

    @production.run
    def _():
        commit_call(tasks.job, "held", countdown=3600)
        revoke("order:7")
        call_command("dumpdata", output=dump)
        call_command("dumpdata", output=clean, exclude=["celery_safeguards"])

    worker.kill()
    assert (rows(production), sent_when_due(production)) == (["held"], ["held"])

    staging.run(lambda: call_command("loaddata", dump))
    assert (sent_when_due(staging), rows(staging)) == ([], ["held"])
    assert staging.database.execute("SELECT scope FROM celery_safeguards_revocation") == [
        ("order:7",)
    ]
    assert "celery_safeguards" not in (production.directory / "clean.json").read_text()

    production.run(lambda: call_command("loaddata", dump))
    assert sent_when_due(production) == ["held"]
