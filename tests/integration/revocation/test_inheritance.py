"""What a task sends counts as created when that task was."""

import pytest
from celery import chain, chord, group

from celery_safeguards import is_revoked, revoke
from tests.integration.revocation import tasks
from tests.integration.revocation.running import drain
from tests.integration.revocation.tasks import plain, send

pytestmark = [pytest.mark.corner, pytest.mark.deployment(tasks=[tasks])]


def pause_midway(site, start, *scopes):
    """Start a task, revoke while it runs, and return what is sent from then on."""
    earlier = len(site.ledger.values("sent"))
    with site.hold("midway") as gate:
        task_id = start()
        gate.wait_for_arrival()
        site.run(revoke, *scopes)
    return task_id, drain(site, generations=4)[earlier:]


def start_with_a_link():
    link = send.si(1, "link")
    result = link.freeze()
    plain.apply_async((0, "midway"), link=link)
    return result


@pytest.mark.parametrize(
    "extras", [[], ["tests.integration.revocation.with_sentry"]], ids=["bare", "sentry"]
)
def test_a_task_caught_by_a_pause_sends_nothing_that_survives_it(deploy, extras):
    site = deploy(tasks=[tasks, *extras])
    site.start_worker()

    # The other scope's cutoff is later than the parent, and earlier than the child.
    for start in (
        lambda: site.run(lambda: tasks.fan_out.delay(1)),
        lambda: site.client.send_task(tasks.fan_out.name, 1),  # unstamped
    ):
        _, sent = pause_midway(site, start, "campaign:1", "campaign:-1")
        assert sent == ["applied", "child in another scope"]

    for name, start in {
        "retry": lambda: tasks.retried.delay(1),
        "replacement": lambda: tasks.replaced.delay(1),
        "step": lambda: chain(plain.si(gate="midway"), plain.si(), send.si(1, "step")).delay(),
        "member": lambda: (
            plain.si(gate="midway") | group(send.si(1, "member"), plain.si())
        ).delay()[0],
        "body": lambda: chord([plain.si(gate="midway"), plain.si()], send.si(1, "body")).delay(),
        "link": start_with_a_link,
    }.items():
        _, sent = pause_midway(site, lambda start=start: site.run(start), "campaign:2")
        assert sent == [name]
        task_id, sent = pause_midway(site, lambda start=start: site.run(start), "campaign:1")
        assert sent == [], name
        assert site.client.state(task_id) == "REVOKED", name


def test_a_chord_that_celery_polls_for_inherits_too(deploy):
    site = deploy(backend="sqlite", celery={"result_chord_retry_interval": 0.1})
    site.start_worker()

    def start():
        return site.run(lambda: chord([plain.si(gate="midway")] * 2, send.si(1, "body")).delay())

    task_id, _ = pause_midway(site, start, "campaign:1")
    site.client.wait_for_state(task_id, "REVOKED")
    site.client.wait_for_state(start(), "SUCCESS")
    assert site.ledger.values("sent") == ["body"]


def test_a_task_that_revokes_and_then_enqueues_keeps_its_new_work(site):
    site.start_worker()
    site.run(lambda: tasks.restart.delay(1))
    assert drain(site, generations=2) == ["new work in a transaction", "new work"]

    site.run(lambda: tasks.restart_another.apply_async([2], link=send.si(2, "old callback")))
    assert drain(site, generations=2)[2:] == ["namesake of its callback"]

    _, sent = pause_midway(
        site, lambda: site.run(lambda: tasks.fail_to_restart.delay(3)), "campaign:3"
    )
    assert sent == []
    assert site.ledger.values("is revoked") == [False, True]


def test_is_revoked_tells_a_running_task_of_its_own_scopes_only(site):
    site.start_worker()
    site.run(revoke, "campaign:1")
    for start, scope, answers in [
        (lambda: site.run(lambda: tasks.watch.delay(1)), "campaign:2", [False, False]),
        (lambda: site.run(lambda: tasks.watch.delay(1)), "campaign:1", [False, True]),
        (lambda: site.client.send_task(tasks.watch.name, 1), "campaign:1", [False, True]),
    ]:
        task_id, _ = pause_midway(site, start, scope)
        assert site.ledger.values("is revoked", task_id=task_id) == answers
    assert site.run(is_revoked) is False
