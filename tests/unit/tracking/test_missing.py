"""Which missing tasks a fault explains, and what is said of the others."""

import pytest
from django.db import connection

from celery_safeguards import revoke
from celery_safeguards.db import observations, schema
from celery_safeguards.db.connections import Database
from celery_safeguards.utils.timestamps import span
from celery_safeguards.worker.missing import GONE, UNRECORDED, Findings, Judge
from tests.project.celery import app
from tests.support.operations import column, now, track

pytestmark = pytest.mark.django_db(databases="__all__")


@pytest.fixture
def miss():
    """After two faults: judge one missing task for each scope. Returns the states so far."""
    app.set_current()
    origin, sent_at = f"{schema.require(connection).identity}:::default", now() - span(10)
    observations.note_served(connection, "project", "celery", sent_at - span(600))
    for event in ("a death", "a lost connection"):
        observations.note_fault(connection, "project", "celery", event, sent_at + span(1), 1)

    def judge(*scopes, lost=(), last_death=0, **columns):
        columns |= {"aged_from": sent_at, "origin": origin}
        missed = [track("queued", *filter(None, [scope]), **columns) for scope in scopes]
        history = observations.history(connection, "project", "celery")
        findings = Findings("celery", history, now(), lost, True, True, last_death)
        Judge(app, Database(), lambda: None).decide([column("id")[i] for i in missed], findings)
        return sorted(column("state").values())

    return judge


@pytest.mark.parametrize(
    ("rounds", "resent"),
    [([2], 2), ([1, 1], 2), ([1, 1, 1], 2), ([3], 0), ([3, 1], 0)],
    ids=["together", "one by one", "one too many", "a purge", "the rest of a purge"],
)
def test_faults_explain_what_they_can_have_lost_whenever_it_is_missed(miss, rounds, resent):
    *_, states = [miss(*["job:1"] * count) for count in rounds]

    assert states == ["failed"] * (sum(rounds) - resent) + ["waiting"] * resent


def test_what_release_0_1_has_swept_is_revoked_and_no_sign_of_a_purge(miss):
    revoke("job:2", forever=True)

    assert miss("job:1", *["job:2"] * 3) == ["revoked"] * 3 + ["waiting"]
    assert set(column("reason").values()) >= {"scope 'job:2' was revoked forever"}


def test_after_a_death_one_that_needs_no_database_may_have_run(miss):
    assert miss(None, None, "job:1", last_death=now()) == ["failed"] * 3
    assert sorted(column("reason").values()) == [UNRECORDED, UNRECORDED, GONE]


@pytest.mark.parametrize(("flushed_ago", "state"), [(15, "waiting"), (25, "failed")])
def test_a_flush_explains_a_task_that_was_running_then_and_was_given_back(miss, flushed_ago, state):
    flush = range(now() - span(flushed_ago))

    assert miss(*["job:1"] * 3, lost=[flush], queued_at=now() - span(20)) == [state] * 3
