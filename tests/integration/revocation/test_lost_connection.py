"""A process that serves no requests, such as beat, never has its connection replaced by Django."""

import pytest
from django.db import connection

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


@pytest.mark.deployment(tasks=[tasks], proxied=["database"])
def test_a_connection_of_djangos_that_is_lost_is_passed_over_each_time(site):
    site.run(lambda: connection.ensure_connection())
    site.database.proxy.cut()
    for number in (1, 2, 3):
        site.run(revoke, f"campaign:{number}")
    assert site.database.execute("SELECT COUNT(*) FROM celery_safeguards_revocation") == [(3,)]
