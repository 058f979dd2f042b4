import pytest

from celery_safeguards.operations import history, scopes, search
from celery_safeguards.operations.revoke import revoke_scopes
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.timestamps import to_datetime
from tests.support.operations import now, safeguards, store

pytestmark = [
    pytest.mark.django_db(databases=["default", "other"], transaction=True),
    pytest.mark.usefixtures("tables"),
]


def test_each_action_is_recorded_with_its_actor():
    replayed, discarded = store(marks={"scopes": ["a"]}), store()
    storage = Storage(actor="ada")
    assert "1 task" in scopes.pause_scopes(storage, ["a"])[0]
    assert [each.scope for each in scopes.paused_scopes(storage)] == ["a"]
    scopes.resume_scopes(storage, ["a"])
    assert "1 task" in revoke_scopes(storage, ["a"], to_datetime(now()), False)[0]
    scopes.unrevoke_scopes(storage, ["a"])
    safeguards("replay", replayed)
    safeguards("discard", discarded, "--no-input")

    actions = [(each.action, each.actor) for each in history.of_scope(storage, "a")]
    assert actions == [(each, "ada") for each in ("unrevoke", "revoke", "resume", "pause")]
    assert [each.action for each in history.of_task(storage, replayed)] == ["replay"]
    assert [each.action for each in history.of_task(storage, discarded)] == ["discard"]
    assert search.resolve_ids(storage, replayed[:8].upper()) == [replayed]
