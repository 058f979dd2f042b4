"""The sweep of waiting, held and parked rows, on any broker."""

import pytest
from django.db import transaction

from celery_safeguards import lifecycle, now
from celery_safeguards.tasks import revoke_scope
from tests.integration.sweep import tasks
from tests.integration.sweep.helpers import pause, stored_ids
from tests.project.probes import die
from tests.support.databases import STORED
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(
    tasks=[tasks], safeguards={"HOLD_AFTER": 60, "REQUEUE_DELAY": 600}
)

DUE_TIMES = f"SELECT task_id, due_at FROM {STORED} ORDER BY id"


@pytest.mark.parametrize(
    ("database", "broker"), [("postgres", "redis"), ("mysql", "rabbitmq"), ("sqlite", "sqlite")]
)
def test_held_and_parked_rows_end_and_the_others_keep_their_time(site, database, broker):
    site.start_worker(tasks=[])

    @site.run
    def sent():
        def hold_and_park(campaign):
            held = tasks.send.apply_async([campaign], countdown=3600)
            once = tasks.charge.apply_async([campaign], countdown=3600)
            return [held.id, once.id, tasks.send.delay(campaign).id]

        return hold_and_park(1), now(), hold_and_park(1) + hold_and_park(11)

    revoked, cutoff, kept = sent
    wait_until(lambda: stored_ids(site) == {*revoked, *kept})
    before = site.database.execute(DUE_TIMES)
    sweep = site.run(lambda: revoke_scope.delay("campaign:1", created_before=cutoff))

    assert site.client.wait_for_state(sweep, "SUCCESS") == 3
    assert [site.client.state(task_id) for task_id in revoked] == ["REVOKED"] * 3
    assert list(site.database.execute(DUE_TIMES)) == [row for row in before if row[0] in kept]


@pytest.mark.deployment(aliases=["other"], safeguards={"RELAY_AFTER": 0})
def test_waiting_rows_go_from_every_database_unless_someone_is_sending_them(site):
    for alias, count in (("default", 1020), ("other", 1)):
        with pytest.raises(ProducerDied):

            @site.run
            def _(alias=alias, count=count):
                with transaction.atomic(using=alias):
                    transaction.on_commit(die, using=alias)
                    for _ in range(count):
                        tasks.send.delay(1)

    being_sent, failed, *_ = stored_ids(site)
    update = "UPDATE celery_safeguards_message SET {} WHERE task_id = '{}'"
    site.database.execute(update.format("owner = 1, due_at = due_at + 600000000", being_sent))
    site.database.execute(update.format("owner = NULL, due_at = NULL, state = 'failed'", failed))

    assert site.run(pause, 1) == 1019
    assert stored_ids(site) == {being_sent, failed}
    assert len(set(site.ledger.values("revoked"))) == site.ledger.count("revoked") == 1019
    assert site.run(pause, 1) == 0


@pytest.mark.deployment(safeguards={"RELAY_AFTER": 0})
def test_rows_that_a_stalled_sweep_had_claimed_go_to_the_workers_check(site):
    with pytest.raises(ProducerDied):

        @site.run
        def _():
            with transaction.atomic():
                transaction.on_commit(die)
                for label in ("ended", "gate", "left", "left too"):
                    tasks.send.delay(1, label)

    ended, in_hand, *left = [row[0] for row in site.database.execute(DUE_TIMES)]
    site.run(lambda: setattr(lifecycle, "LEASE", 1))
    with site.hold("ending") as gate:
        site.producer.begin(pause, 1)
        gate.wait_for_arrival()
        site.start_worker()
        gate.wait_for_arrival(2)

    assert site.producer.result() == 2
    site.ledger.wait_for("revoked", 5)
    assert sorted(site.ledger.values("revoked")) == sorted([ended, in_hand, in_hand, *left])
    wait_until(lambda: stored_ids(site) == set())
