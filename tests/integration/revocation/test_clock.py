"""The database's clock is set back. Its function is shadowed, so no real clock is touched."""

import json

import pytest
from django.db import transaction

from celery_safeguards import revoke
from tests.integration.commit.helpers import rows
from tests.integration.revocation import tasks
from tests.integration.revocation.running import drain
from tests.integration.revocation.tasks import send
from tests.integration.stock.helpers import set_default
from tests.project import probes
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks])


def set_clock(site, seconds):
    site.database.execute(
        "CREATE OR REPLACE FUNCTION public.statement_timestamp() RETURNS timestamptz STABLE "
        f"LANGUAGE sql AS $$ SELECT pg_catalog.statement_timestamp() + interval '{seconds} s' $$"
    )
    set_default(site, "search_path", "public, pg_catalog")


def problems(site):
    found = json.loads(site.manage("safeguards", "status", "--json").stdout)["problems"]
    return [problem["text"] for problem in found if problem["kind"] == "clock"]


def test_a_cutoff_ahead_of_the_clock_skips_only_what_is_surely_older(site):
    set_clock(site, 3600)
    site.run(lambda: send.delay(1, "paused"))
    site.run(revoke, "campaign:1")
    set_clock(site, 0)
    site.run(lambda: send.delay(1, "resumed"))
    site.start_worker(pool="solo")
    assert drain(site) == ["resumed"]
    [problem] = problems(site)
    assert "'campaign:1'" in problem


def test_a_new_revocation_replaces_a_cutoff_that_is_ahead(site):
    set_clock(site, 3600)
    site.run(revoke, "campaign:1")
    set_clock(site, 0)
    site.run(lambda: send.delay(1, "paused again"))
    site.run(revoke, "campaign:1")
    site.run(lambda: send.delay(1, "resumed"))
    site.start_worker(pool="solo")
    assert (drain(site), problems(site)) == (["resumed"], [])


def test_the_clock_catching_up_skips_nothing_that_was_sent_meanwhile(site):
    set_clock(site, -86_400)
    site.run(lambda: send.delay(1, "a day old"))
    set_clock(site, 25)
    site.run(revoke, "campaign:1")
    set_clock(site, 0)
    site.run(lambda: send.delay(1, "resumed"))
    site.start_worker(pool="solo", queues=["other"])
    query = (
        "SELECT cutoff < date_part('epoch', now()) * 1e6 - 1e9 FROM celery_safeguards_revocation"
    )
    wait_until(lambda: site.database.execute(query) == [(True,)])
    set_clock(site, 60)
    site.start_worker(pool="solo")
    assert drain(site) == ["resumed"]


def test_a_lease_from_before_does_not_strand_its_row(site):
    def crash():
        with transaction.atomic():
            transaction.on_commit(probes.die)
            send.delay(1, "committed")

    set_clock(site, 3600)
    with pytest.raises(ProducerDied):
        site.run(crash)
    set_clock(site, 0)
    assert "was set back by 59m" in problems(site)[0]
    site.start_worker(pool="solo").wait_for_log("was set back")
    set_clock(site, 16)  # The rest of the new lease.
    wait_until(lambda: rows(site) == [])
    assert drain(site) == ["committed"]
