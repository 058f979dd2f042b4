"""Keywords that signal receivers add and remove are no part of a task's signature."""

import pytest
from celery import current_app

from tests.integration.deploy import hooked
from tests.integration.deploy.helpers import PATIENT, wait_for_rows


@pytest.mark.corner
@pytest.mark.deployment(tasks=[hooked], safeguards=PATIENT)
def test_only_the_callers_own_keywords_have_to_fit(site):
    @site.run
    def _():
        hooked.hooked.delay("by position")
        hooked.hooked.delay(label="by keyword")
        hooked.hooked.delay("long", padding="x" * 2000)
        current_app.send_task("hooked", ["new"], {"urgent": True})
        current_app.send_task("hooked", ["new, and long"], {"padding": "x" * 2000, "urgent": True})
        current_app.send_task("hooked", ["new, and hidden"], {"urgent": True}, kwargsrepr="{***}")

    site.start_worker()
    site.ledger.wait_for("hooked", 3)
    wait_for_rows(site, parked=3)
    assert sorted(site.ledger.values("hooked")) == ["by keyword", "by position", "long"]


@pytest.mark.deployment(tasks=[hooked], safeguards=PATIENT)
def test_a_new_worker_releases_a_task_that_has_a_hooks_keyword(site):
    old = site.start_worker(release="old")
    site.run(lambda: hooked.new.delay(label="released"))
    wait_for_rows(site, parked=1)
    old.stop()
    site.start_worker(release="new")
    site.ledger.wait_for("hooked")
    assert site.ledger.values("hooked") == ["released"]
