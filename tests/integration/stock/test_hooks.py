"""Our patches fail closed and loudly, and what stock Celery accepts still works."""

from uuid import UUID

import celery.exceptions
import pytest
from celery import Celery
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from django.db import transaction

from tests.integration.commit.helpers import commit_call, queued, rolled_back
from tests.integration.stock import tasks
from tests.integration.stock.helpers import beside_stock

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks])]
OWN_AMQP = "tests.integration.stock.own_amqp"


@pytest.mark.deployment(app_options={"amqp": f"{OWN_AMQP}:OwnProducer"})
def test_an_amqp_class_with_its_own_producer_still_waits_for_the_commit(site):
    @site.run
    def _():
        with rolled_back():
            tasks.job.delay("rolled back")
        commit_call(tasks.job, "committed")

    assert queued(site) == ["committed"]


@pytest.mark.deployment(app_options={"amqp": f"{OWN_AMQP}:NoKombu"})
def test_a_message_that_passes_kombu_by_is_named_in_the_log(site):
    site.run(lambda: commit_call(tasks.job))
    assert site.ledger.values("escaped") == ["stock.job"]
    assert "A stock.job task has no safeguard" in site.producer.logs()


def test_a_patch_that_was_replaced_is_named_by_the_check_and_at_the_call(site):
    @site.run
    def _():
        call_command("check", fail_level="WARNING")
        stock = Celery.send_task.__wrapped__
        Celery.send_task = stock
        with pytest.raises(SystemCheckError, match=r"W002.*Celery\.send_task"):
            call_command("check", fail_level="WARNING")
        commit_call(tasks.job)

    assert "A stock.job task did not wait for the commit" in site.producer.logs()


def test_a_wait_with_a_time_out_for_ones_own_commit_raises_both_errors(site):
    @site.run
    def _():
        for is_eager in (False, True):
            tasks.job.app.conf.task_always_eager = is_eager
            with transaction.atomic():
                result = tasks.job.delay()
                with pytest.raises(celery.exceptions.TimeoutError, match="never end") as raised:
                    result.get(timeout=5)
                assert isinstance(raised.value, RuntimeError)
                with pytest.raises(RuntimeError) as raised:
                    result.get()
                assert type(raised.value) is RuntimeError


@beside_stock
@pytest.mark.deployment(broker="rabbitmq", backend=None)
def test_a_stray_option_that_is_not_json(deploy, plugin):
    site = deploy(plugin=plugin)
    site.start_worker(pool="solo")

    @site.run
    def _():
        for send in (commit_call, lambda task, *args, **options: task.apply_async(args, **options)):
            send(tasks.job, "stray", request=object())

    site.ledger.wait_for("ran", 2)
    assert site.ledger.values("ran") == ["stray"] * 2


@beside_stock
@pytest.mark.deployment(backend=None)
def test_a_task_id_that_is_a_uuid_or_a_number(deploy, plugin):
    site = deploy(plugin=plugin)
    site.start_worker(pool="solo")

    @site.run
    def _():
        for task_id in (UUID(int=7), 7):
            commit_call(tasks.job, str(task_id), task_id=task_id)

    site.ledger.wait_for("ran", 2)
    assert site.ledger.values("ran") == [str(UUID(int=7)), "7"]
