"""A call outside a transaction waits for its row, and does its caller no harm by that."""

import signal
from contextlib import contextmanager

import pytest
from celery import group
from celery.exceptions import SoftTimeLimitExceeded
from django.db import connection, connections
from django.db.backends.signals import connection_created

from tests.integration.commit.helpers import BRIEFLY, seconds_for
from tests.integration.tracking import tasks
from tests.integration.tracking.helpers import TABLE, started, states, wait_for_states
from tests.project.models import Item
from tests.project.probes import die
from tests.support.producer import ProducerDied

pytestmark = pytest.mark.deployment(tasks=[tasks], backend="sqlite")

SERIALIZABLE = {"OPTIONS": {"options": "-c default_transaction_isolation=serializable"}}


def lock_our_table():
    """Until the returned connection is closed."""
    other = connections.create_connection("default")
    locks = {"postgresql": f"BEGIN; LOCK TABLE {TABLE}", "mysql": f"LOCK TABLE {TABLE} WRITE"}
    other.cursor().execute(locks[connection.vendor])
    return other


@pytest.mark.parametrize("database", ["postgres", "mysql", "sqlite"])
def test_it_outlives_its_caller_and_the_broker(site, database):
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            tasks.quiet.delay(0)
            group(tasks.quiet.s(n) for n in (1, 2)).delay()
            Item.objects.count()  # Django's connection is open from here on.
            tasks.quiet.delay(3)
            die()

    assert states(site) == {"queued": 4}
    site.broker.redis.client().flushall()
    site.start_worker(pool="solo")
    wait_for_states(site, succeeded=4)
    assert started(site) == [0, 1, 2, 3]


@pytest.mark.parametrize("database", ["postgres", "mysql"])
def test_a_raw_transaction_stays_the_callers(site, database):
    @site.run
    def _():
        connection.cursor().execute("BEGIN")
        Item.objects.create()
        tasks.scoped.delay(0)
        connection.cursor().execute("ROLLBACK")
        assert Item.objects.count() == 0

    assert states(site) == {"queued": 1}


@pytest.mark.deployment(database="sqlite")
def test_on_sqlite_the_caller_can_write_while_it_reads(site):
    @site.run
    def _():
        Item.objects.bulk_create(Item() for _ in range(5))
        for item in Item.objects.iterator(chunk_size=1):
            tasks.quiet.delay(item.pk)
            item.delete()

    assert states(site) == {"queued": 5}


@pytest.mark.parametrize("database", ["postgres", "mysql"])
@pytest.mark.deployment(hangs=["database"])
def test_a_lock_on_our_table_holds_up_one_call_and_no_query(site, database):
    @site.run
    def _():
        Item.objects.count()
        lock = lock_our_table()
        assert seconds_for(lambda: [tasks.quiet.delay(n) for n in range(20)]) < BRIEFLY
        assert Item.objects.count() == 0
        lock.close()

    wait_for_states(site, queued=20)


@pytest.mark.deployment(database_settings=SERIALIZABLE)
def test_a_signals_exception_during_the_write_loses_no_row(site):
    @site.run
    def _():
        def interrupt(*_):
            raise SoftTimeLimitExceeded

        tasks.quiet.delay(0)
        lock = lock_our_table()
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 3)
        with pytest.raises(SoftTimeLimitExceeded):
            tasks.quiet.delay(1)
        lock.close()

    wait_for_states(site, queued=2)


@contextmanager
def failing_logins(kind):
    def no_token(self):
        raise kind("the token service did not answer")

    connection.close()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(connections["default"]), "get_connection_params", no_token)
        yield


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError])
def test_any_error_at_the_login_leaves_the_task_sent_and_its_row_for_later(site, kind):
    @site.run
    def _():
        with failing_logins(kind):
            tasks.scoped.delay(0)
            tasks.scoped.apply_async([1], countdown=3600)

    wait_for_states(site, queued=2)
    assert site.client.queue_length() == 2
    site.producer.wait_for_log(f"the login raised {kind.__name__}")


@pytest.mark.deployment(migrated=False)
def test_before_migrate_calls_share_a_login(site):
    @site.run
    def _():
        logins = []
        connection_created.connect(lambda **_: logins.append(1), weak=False)
        for number in range(50):
            tasks.quiet.delay(number)
        assert len(logins) < 10
