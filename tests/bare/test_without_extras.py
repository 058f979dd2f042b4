"""`make bare` runs these against the wheel, installed with no extras and no database driver."""

import contextlib
import json
import pkgutil
import re
from importlib import import_module
from importlib.util import find_spec

import pytest
from django.contrib.auth import get_user_model
from django.db import transaction
from django.test import Client

import celery_safeguards
from celery_safeguards import now
from celery_safeguards.tasks import revoke_scope
from tests.integration.end_to_end import tasks
from tests.project.probes import die
from tests.support.producer import ProducerDied
from tests.support.waiting import wait_until

pytestmark = pytest.mark.deployment(
    database="sqlite",
    broker="rabbitmq",
    backend="rpc",
    admin=True,
    tasks=[tasks],
    safeguards={"RELAY_AFTER": 1, "REQUEUE_DELAY": 600},
)

#: The modules that are loaded only where their library is in use.
NEED_A_LIBRARY = {
    "celery_safeguards.metrics",
    "celery_safeguards.relay.redis",
    "celery_safeguards.relay.sqs",
    "celery_safeguards.revocation.sweep.lists",
    "celery_safeguards.revocation.sweep.queues",
}


@pytest.mark.parametrize("library", ["redis", "prometheus_client", "psycopg", "sqlalchemy"])
def test_the_environment_is_bare(library):
    assert find_spec(library) is None, "Run these tests with `make bare`."


def test_every_module_that_needs_no_library_imports():
    found = pkgutil.walk_packages(celery_safeguards.__path__, "celery_safeguards.")
    names = {module.name for module in found}
    assert names > NEED_A_LIBRARY

    for name in sorted(names - NEED_A_LIBRARY):
        import_module(name)


def test_metrics_name_their_extra():
    with pytest.raises(ImportError, match=r"celery-safeguards\[prometheus\]"):
        import_module("celery_safeguards.metrics")


def test_the_three_safeguards_work(site):
    @site.run
    def _():
        with contextlib.suppress(ZeroDivisionError), transaction.atomic():
            tasks.send.delay(1, "rolled back")
            raise ZeroDivisionError
        with transaction.atomic():
            tasks.send.delay(1, "committed")
        tasks.send.delay(2, "before the cutoff")
        revoke_scope.delay("campaign:2", created_before=now())
        tasks.send.delay(2, "after the cutoff")
        tasks.novelty.delay(7)

    with pytest.raises(ProducerDied):

        @site.run
        def _():
            with transaction.atomic():
                transaction.on_commit(die)
                tasks.send.delay(1, "orphan")

    old = site.start_worker(release="old")
    site.ledger.wait_for("sent", 3)
    wait_until(lambda: status(site)["parked"] == 1)
    wait_until(lambda: re.search(r"revoke_scope\S+ succeeded", old.logs()), show=old.logs)
    assert "Traceback" not in old.logs()
    old.kill()
    site.start_worker(release="new")
    site.ledger.wait_for("novelty")

    assert sorted(site.ledger.values("sent")) == ["after the cutoff", "committed", "orphan"]


def test_the_commands_and_the_admin_work(site):
    site.start_worker(release="old", safeguards={"MAX_REQUEUES": 0})
    task_id = site.run(lambda: tasks.novelty.delay(7))
    wait_until(lambda: status(site)["failed"] == 1)

    def command(*arguments):
        return site.manage("safeguards", *arguments).stdout

    assert task_id in command("list")
    assert "novelty" in command("show", task_id)
    assert "campaign:3" in command("revoke", "campaign:3")

    @site.run
    def _():
        client = Client()
        client.force_login(get_user_model().objects.create_superuser("ada"))
        for page, text in [
            ("overview/", "novelty"),
            ("storedmessage/", task_id),
            (f"storedmessage/task/?id={task_id}", "novelty"),
            ("revocation/", "campaign:3"),
        ]:
            assert text in client.get(f"/admin/celery_safeguards/{page}").text

    command("replay", task_id)
    wait_until(lambda: status(site)["failed"] == 1)
    command("prune", "--older-than", "30d")
    command("discard", task_id, "--no-input")
    assert status(site)["failed"] == 0


def status(site):
    return json.loads(site.manage("safeguards", "status", "--json").stdout)
