"""A skip is never silent, and leaves nothing waiting."""

import contextlib

import pytest
from celery import chain, chord, group
from celery.exceptions import TaskRevokedError
from django.db import transaction

from celery_safeguards import revoke
from tests.integration.revocation import listeners, tasks
from tests.integration.revocation.running import drain
from tests.integration.revocation.tasks import plain, send
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks, listeners])]


@contextlib.contextmanager
def revoked_events(app):
    """Yields a function that returns the ids in the `task-revoked` events so far."""
    ids = []
    with app.connection_for_read() as connection:
        handlers = {"task-revoked": lambda event: ids.append(event["uuid"])}
        receiver = app.events.Receiver(connection, handlers=handlers)
        with receiver.consumer_context(wakeup=False) as (listening, _, _):

            def so_far():
                with contextlib.suppress(TimeoutError):
                    listening.drain_events(timeout=0.1)
                return ids

            so_far()
            yield so_far


def test_a_skip_is_stored_signalled_and_logged(site):
    @site.run
    def facts():
        result = tasks.send_for.delay("acme", 1, "a private argument")
        with transaction.atomic():
            revoke("campaign:never")
            transaction.set_rollback(True)
        return result, revoke("tenant:acme").isoformat(timespec="microseconds")

    task_id, cutoff = facts
    with revoked_events(site.client.app) as so_far:
        worker = site.start_worker("--task-events")
        assert wait_until(so_far) == [task_id]

    assert drain(site) == []
    error = site.client.wait_for_state(task_id, "REVOKED")
    assert isinstance(error, TaskRevokedError)
    assert f"scope 'tenant:acme' was revoked with cutoff {cutoff}" in str(error)
    name = tasks.send_for.name
    assert site.ledger.values("task_revoked") == [[name, task_id, False, False]]
    assert site.ledger.values("skipped") == [[name, task_id, "revoked"]]
    assert [scope for scope, _ in site.ledger.values("revoked")] == ["tenant:acme"]
    worker.wait_for_log(f"Skipped task {name}[{task_id}]: it was created at")
    assert "a private argument" not in worker.logs()


@pytest.mark.parametrize("backend", ["redis", "sqlite"])
def test_chain_tails_groups_and_chords_end(deploy, backend):
    site = deploy(backend=backend, celery={"result_chord_retry_interval": 0.1})

    @site.run
    def _():
        def step(task_id):
            return send.si(2, task_id).set(task_id=task_id)

        def revoked(task_id):
            return send.si(1, task_id).set(task_id=task_id)

        chain(revoked("head"), step("tail"), step("tail's tail")).delay()
        chain(plain.si(), revoked("middle"), group(step("fork 1"), step("fork 2"))).delay()
        group(revoked("member"), step("other member")).delay()
        chord([revoked("header"), plain.si()], step("body") | step("body's tail")).delay()
        chord([revoked("inner") | step("inner tail"), plain.si()], step("outer body")).delay()
        revoked("linked").apply_async(link=step("link"))
        revoke("campaign:1")

    site.start_worker()
    for task_id in ("head", "tail", "tail's tail", "middle", "fork 1", "fork 2", "member"):
        site.client.wait_for_state(task_id, "REVOKED")
    for task_id in ("header", "inner", "inner tail", "linked", "link"):
        site.client.wait_for_state(task_id, "REVOKED")
    for task_id in ("body", "body's tail", "outer body"):
        wait_until(lambda i=task_id: site.client.state(i) in ("REVOKED", "FAILURE"), task_id)
    assert drain(site, generations=2) == ["other member"]


def test_eager_tasks_are_skipped_too(deploy):
    site = deploy(database="sqlite", broker="sqlite", celery={"task_always_eager": True})

    @site.run
    def states():
        with transaction.atomic():
            before = send.delay(1, "before")
            revoke("campaign:1")
            after = send.delay(1, "after")
        return before.state, after.state

    assert site.ledger.values("sent") == ["after"]
    assert states == ("REVOKED", "SUCCESS")
