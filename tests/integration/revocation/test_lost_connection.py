"""A process that serves no requests, such as beat, never has its connection replaced by Django."""

import pytest

from celery_safeguards import revoke
from tests.integration.revocation import tasks
from tests.integration.revocation.running import drain
from tests.integration.revocation.tasks import send


@pytest.mark.deployment(tasks=[tasks], proxied=["database"])
def test_tasks_sent_after_the_database_is_back_can_be_revoked(site):
    site.run(lambda: send.delay(0, "kept"))
    site.database.proxy.cut()
    site.run(lambda: [send.delay(1, "wrong") for _ in range(2)])
    site.start_producer().run(revoke, "campaign:1")
    site.start_worker()
    assert drain(site) == ["kept"]
