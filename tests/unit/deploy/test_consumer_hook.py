"""Which messages the consumer hook runs, keeps or gives back, and what then becomes of them."""

import json
from types import SimpleNamespace

import pytest
from celery import Celery
from celery.exceptions import NotRegistered
from django.test import override_settings
from kombu import Message, Queue

from celery_safeguards.db.rows import State
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils import log
from celery_safeguards.worker import classify
from celery_safeguards.worker import consumer as hook_module
from celery_safeguards.worker.capabilities import OwnCapabilities
from celery_safeguards.worker.consumer import ConsumerHook

pytestmark = pytest.mark.corner

app = Celery(broker="memory://", set_as_current=False, fixups=[])


@app.task(name="known", shared=False)
def known(label, padding=""):
    pass


@app.task(name="anything", bind=True, shared=False)
def anything(self, **options):
    pass


CONSUMER = SimpleNamespace(
    app=app,
    strategies=["known", "anything"],
    task_consumer=SimpleNamespace(queues=[Queue("q")]),
    connection=app.connection_for_read(),
)


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(log, "_said", {})


def delivery(name, args=(), kwargs=None, *, added=None, **options):
    """`added` is what a `before_task_publish` receiver puts among the keywords."""
    headers, _, (args, kwargs, workflow), _ = app.amqp.as_task_v2(
        "id", name, args, kwargs, **options
    )
    body = json.dumps([args, {**kwargs, **(added or {})}, workflow])
    return Message(body, headers=headers, content_type="application/json")


def deliver(message):
    """Returns "run" if Celery gets it, "requeue", or the message as it was kept."""
    outcomes = []
    run, requeue = (lambda _: outcomes.append("run")), (lambda _: outcomes.append("requeue"))
    ConsumerHook(CONSUMER, run, None, SimpleNamespace(keep=outcomes.append), requeue).on_message(
        message, "q"
    )
    [outcome] = outcomes
    return outcome


def fault(*args, **kwargs):
    raise ValueError(f"a fault with {args}")


@pytest.mark.parametrize(
    ("args", "kwargs", "added"),
    [
        (["by position"], {}, {"request_id": 7}),
        ([], {"label": "by keyword"}, {"request_id": 7}),
        (["long"], {"padding": "x" * 2000}, {"_trace": 7}),
    ],
)
def test_a_keyword_that_a_receiver_added_does_not_have_to_fit(args, kwargs, added):
    assert deliver(delivery("known", args, kwargs, added=added)) == "run"


@pytest.mark.parametrize(
    ("kwargs", "options"),
    [({}, {}), ({"padding": "x" * 2000}, {}), ({}, {"kwargsrepr": "{***}"})],
)
def test_the_callers_own_keywords_have_to_fit(kwargs, options):
    message = delivery("known", [1], {**kwargs, "urgent": True}, added={"_trace": 7}, **options)
    assert "urgent" in str(deliver(message).problem)


def test_a_call_that_only_seems_to_fit_is_not_kept_for_ever(monkeypatch):
    own = OwnCapabilities(CONSUMER).current()
    kept = deliver(delivery("anything", kwargs={"self": 1}))
    assert own.can_run("anything", "q", kept.message.header.call_signature)

    no_cutoffs = SimpleNamespace(run=lambda *_: {})
    monkeypatch.setattr(classify.connections, "Database", lambda **_: no_cutoffs)
    monkeypatch.setattr(classify, "WorkerRegistry", lambda: own)
    with override_settings(CELERY_SAFEGUARDS={"MAX_REQUEUES": 0}):
        [row] = classify.Classifier(Environment(app), lambda: own).classify([kept])
    assert row.state == State.FAILED


@pytest.mark.parametrize(
    "headers", [{"id": None}, {"id": []}, {"task": []}, {"eta": "soon"}, {"expires": 5}]
)
def test_a_malformed_message_is_left_to_celery_and_is_no_fault_of_ours(headers, caplog):
    message = delivery("unknown")
    assert isinstance(deliver(message).problem, NotRegistered)
    message.headers.update(headers)
    assert deliver(message) == "run"
    assert caplog.text == ""


@override_settings(CELERY_SAFEGUARDS={"RENAMED": {"former": "known"}})
@pytest.mark.parametrize("name", ["known", "former"])
def test_a_known_task_runs_after_a_fault_of_ours(monkeypatch, caplog, name):
    monkeypatch.setattr(hook_module, "argument_check", fault)
    message = delivery(name, [1])
    assert deliver(message) == "run"
    assert message.headers["task"] == "known"
    assert "Unexpected ValueError" in caplog.text


@pytest.mark.parametrize("name", ["unknown", "known"])
@pytest.mark.parametrize("broken", ["call_signature", "KeptMessage"])
def test_celery_never_gets_what_it_would_discard_after_a_fault(monkeypatch, caplog, name, broken):
    monkeypatch.setattr(hook_module, broken, fault)
    for _ in range(2):
        assert deliver(delivery(name, ["a secret", 2, 3])) == "requeue"
    assert caplog.text.count("Unexpected ValueError in the consumer hook") == 1
    assert "in fault" in caplog.text
    assert "a secret" not in caplog.text
