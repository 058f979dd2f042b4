"""Keywords that signal receivers add and remove are no part of a task's signature."""

import pytest

from tests.integration.deploy import hooked
from tests.integration.deploy.helpers import PATIENT, wait_for_rows


@pytest.mark.deployment(tasks=[hooked], safeguards=PATIENT)
def test_a_new_worker_releases_a_task_that_has_a_hooks_keyword(site):
    old = site.start_worker(release="old")
    site.run(lambda: hooked.new.delay(label="released"))
    wait_for_rows(site, parked=1)
    old.stop()
    site.start_worker(release="new")
    site.ledger.wait_for("hooked")
    assert site.ledger.values("hooked") == ["released"]
