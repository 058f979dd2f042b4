"""django-celery-beat's `DatabaseScheduler`."""

import signal
import sys

import pytest

from tests.integration.commit.helpers import rows
from tests.integration.other_packages import tasks
from tests.support.deployment import CELERY
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(tasks=[tasks], apps=["django_celery_beat"], proxied=["broker"])

# It does not allow Django 6.1, so requirements/test.txt has it only where that cannot be installed.
if sys.version_info < (3, 12):

    def test_an_outage_leaves_one_tick_and_an_old_worker_keeps_it(site):
        @site.run
        def _():
            from django_celery_beat.models import IntervalSchedule, PeriodicTask

            often = IntervalSchedule.objects.create(every=100_000, period="microseconds")
            PeriodicTask.objects.create(name="often", task="newer", interval=often)

        scheduler = "--scheduler=django_celery_beat.schedulers:DatabaseScheduler"
        beat = site.start_process(*CELERY, "beat", scheduler, "--loglevel=INFO")
        wait_until(site.client.queue_length)
        site.broker.proxy.refuse()
        beat.wait_for_log("until beat's next tick", count=5)
        beat.send_signal(signal.SIGSTOP)
        # It may have been stopped between a tick's write and the delete of the one before.
        assert rows(site) in (["waiting"], ["waiting"] * 2)
        beat.kill()

        site.client.app.control.purge()
        site.broker.proxy.restore()
        site.start_worker(pool="solo", release="old")
        wait_until(lambda: set(rows(site)) == {"parked"})
        site.start_worker(pool="solo")
        site.ledger.wait_for("newer")
