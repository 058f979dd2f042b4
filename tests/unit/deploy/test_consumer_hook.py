"""Which messages the consumer hook runs, keeps or gives back, and what then becomes of them."""

import json
import pickle
import zlib
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
from celery import Celery, signals
from celery.exceptions import NotRegistered
from django.test import override_settings
from kombu import Message, Queue
from kombu.exceptions import DecodeError
from kombu.utils import json as kombu_json

from celery_safeguards.db.capabilities import MAX_BLIND_MISSES, WorkerRegistry
from celery_safeguards.db.rows import State
from celery_safeguards.message import HEADER, JSON, PICKLE, Header
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils import log
from celery_safeguards.worker import classify
from celery_safeguards.worker import consumer as hook_module
from celery_safeguards.worker.backlog import FarOff
from celery_safeguards.worker.capabilities import MAX_UNDECODED, OwnCapabilities
from celery_safeguards.worker.consumer import ConsumerHook

pytestmark = pytest.mark.corner

app = Celery(broker="memory://", set_as_current=False, fixups=[])


@app.task(name="known", shared=False)
def known(label, padding=""):
    pass


@app.task(name="anything", bind=True, shared=False)
def anything(self, **options):
    pass


@app.task(name="unchecked", typing=False, shared=False)
def unchecked(label):
    pass


CONSUMER = SimpleNamespace(
    app=app,
    strategies=["known", "anything", "unchecked"],
    task_consumer=SimpleNamespace(queues=[Queue("q")]),
    connection=app.connection_for_read(),
)


@pytest.fixture(autouse=True)
def nothing_logged_yet(monkeypatch):
    monkeypatch.setattr(log, "_said", {})


@pytest.fixture
def receiver():
    """A project's own, which could remove a keyword."""

    def remove(kwargs, **_):
        kwargs.pop("request_id", None)

    signals.task_prerun.connect(remove)
    yield
    signals.task_prerun.disconnect(remove)


@pytest.fixture
def no_receiver(monkeypatch):
    for name in ("before_task_publish", "task_received", "task_prerun", "worker_process_init"):
        monkeypatch.setattr(getattr(signals, name), "receivers", [])


def delivery(name, args=(), kwargs=None, *, added=None, **options):
    """`added` is what a `before_task_publish` receiver puts among the keywords."""
    headers, _, (args, kwargs, workflow), _ = app.amqp.as_task_v2(
        "id", name, args, kwargs, **options
    )
    body = json.dumps([args, {**kwargs, **(added or {})}, workflow])
    return Message(body, headers=headers, content_type="application/json")


def deliver(message, own=None):
    """Returns "run" if Celery gets it, "requeue", or the message as it was kept."""
    outcomes = []
    run, requeue = (lambda _: outcomes.append("run")), (lambda _: outcomes.append("requeue"))
    ConsumerHook(
        CONSUMER,
        run,
        None,
        SimpleNamespace(keep=outcomes.append),
        own or OwnCapabilities(CONSUMER),
        requeue,
    ).on_message(message, "q")
    [outcome] = outcomes
    return outcome


def fault(*args, **kwargs):
    raise ValueError(f"a fault with {args}")


@pytest.mark.parametrize(
    ("args", "kwargs", "added"),
    [
        (["by position"], {}, {"request_id": 7}),
        ([], {"label": "by keyword"}, {"request_id": 7}),
        ([], {"label": "***"}, {"request_id": 7}),
        ([], {"label": "plain"}, {"label": "encrypted", "key_id": 7}),
        (["long"], {"padding": "x" * 2000}, {"_trace": 7}),
    ],
)
def test_a_keyword_that_a_receiver_added_does_not_have_to_fit(receiver, args, kwargs, added):
    assert deliver(delivery("known", args, kwargs, added=added)) == "run"


@pytest.mark.parametrize(
    ("kwargs", "options"),
    [
        ({}, {}),
        ({"padding": "x" * 2000}, {}),
        ({}, {"kwargsrepr": "{***}"}),
    ],
)
def test_the_callers_own_keywords_have_to_fit(receiver, kwargs, options):
    message = delivery("known", [1], {**kwargs, "urgent": True}, added={"_trace": 7}, **options)
    assert "urgent" in str(deliver(message).problem)


@pytest.mark.parametrize("kwargsrepr", ["{}", "{'padding': ''}", "<hidden>", ""])
def test_where_nothing_removes_a_keyword_no_kwargsrepr_hides_it(no_receiver, kwargsrepr):
    kept = deliver(delivery("known", [1], {"padding": "", "token": "x"}, kwargsrepr=kwargsrepr))
    assert "token" in str(kept.problem)
    assert kept.message.header.call_signature == '[1,"padding","token"]'


def test_the_header_names_the_keywords_that_a_caller_hid(receiver):
    def hidden(**kwargs):
        message = delivery("known", [1], kwargs, added={"request_id": 7}, kwargsrepr="{}")
        header = Header(hidden=True, call_signature=json.dumps([1, *kwargs]))
        message.headers[HEADER] = header.dump()
        return deliver(message)

    assert hidden(padding="a secret") == "run"
    assert "token" in str(hidden(token="a secret").problem)


MONEY = {"__type__": "money", "__value__": "a secret"}
UNDECODABLE = {
    "unsupported type 'money'": (json.dumps([[MONEY], {}, {}]), JSON, {}),
    "(JSONDecodeError)": ('[["a secret"', JSON, {}),
    "(KeyError)": (zlib.compress(b"a secret"), JSON, {"compression": "application/x-new"}),
    "is not accepted": (pickle.dumps([["a secret"], {}, {}]), PICKLE, {}),
    "as application/data": (b"signed: a secret", "application/data", {}),
}


def undecodable(name, cause, **more):
    body, content_type, headers = UNDECODABLE[cause]
    headers = {"task": name, "id": "id", **headers, **more}
    options = {"content_encoding": "binary", "accept": {JSON}}
    return Message(body, headers=headers, content_type=content_type, **options)


@pytest.mark.parametrize("name", ["known", "unchecked"])
@pytest.mark.parametrize("cause", UNDECODABLE)
def test_a_body_that_cannot_be_decoded_is_kept_as_it_came(name, cause):
    own = OwnCapabilities(CONSUMER)
    kept = deliver(undecodable(name, cause), own)
    assert isinstance(kept.problem, DecodeError)
    assert cause in str(kept.problem)
    assert "a secret" not in str(kept.problem)
    assert kept.message.body == UNDECODABLE[cause][0]

    call = (name, "q", kept.message.header.call_signature)
    assert not own.current().can_run(*call)
    untried = OwnCapabilities(CONSUMER).current()
    assert untried.can_run(*call) == (kept.message.content_type == JSON)


@pytest.mark.parametrize("cause", UNDECODABLE)
def test_so_is_that_of_an_unknown_task(cause):
    kept = deliver(undecodable("unknown", cause))
    assert isinstance(kept.problem, NotRegistered)
    assert kept.message.body == UNDECODABLE[cause][0]


def test_the_headers_of_a_refused_message_do_not_pass_for_its_workflow():
    forged = {name: [{"task": "known"}] for name in ("errbacks", "callbacks", "chain")}
    kept = deliver(undecodable("known", "is not accepted", **forged))
    request = kept.message.request(app, data_only=False)
    assert (request.errbacks, request.callbacks, request.chain) == (None, None, None)


def test_a_worker_that_decodes_a_misfit_does_not_send_it_back_to_one_that_cannot():
    own, message = OwnCapabilities(CONSUMER), delivery("known", [1, 2, 3])
    first = deliver(undecodable("known", "(JSONDecodeError)"), old := OwnCapabilities(CONSUMER))
    message.headers[HEADER] = first.message.header.dump()
    call = deliver(message, own).message.header.call_signature
    assert not own.current().can_run("known", "q", call)
    assert not old.current().can_run("known", "q", call)
    assert own.current().can_run("known", "q", first.message.header.call_signature)


def test_one_bad_body_does_not_rule_a_worker_out_for_others():
    old, new = OwnCapabilities(CONSUMER), OwnCapabilities(CONSUMER)
    deliver(undecodable("known", "(JSONDecodeError)"), new)
    call = deliver(undecodable("known", "unsupported type 'money'"), old).message.header
    assert new.current().can_run("known", "q", call.call_signature)
    assert not old.current().can_run("known", "q", call.call_signature)


def with_body(body, content_type=JSON):
    options = {"content_encoding": "binary", "accept": {content_type}}
    return Message(
        body, headers={"task": "known", "id": "id"}, content_type=content_type, **options
    )


def test_a_heartbeat_lists_only_the_latest_failures():
    own = OwnCapabilities(CONSUMER)
    for number in range(MAX_UNDECODED + 5):
        kept = deliver(with_body(json.dumps([[{**MONEY, "__type__": f"t{number}"}], {}, {}])), own)
    assert len(own.current().undecoded) == MAX_UNDECODED
    assert not own.current().can_run("known", "q", kept.message.header.call_signature)


@pytest.mark.parametrize("decoder", [partial(getattr, json), import_module])
def test_a_decoder_that_looks_a_value_up_does_not_put_it_in_the_reason(monkeypatch, decoder):
    monkeypatch.setitem(kombu_json._decoders, "money", decoder)
    kept = deliver(with_body(json.dumps([[{**MONEY, "__value__": "secret"}], {}, {}])))
    assert "Error)" in str(kept.problem)
    assert "secret" not in str(kept.problem)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"cabsent\nPrice\n.", "'absent'"),
        (b"cjson\nPrice\n.", "'Price'"),
        (b"cbuiltins\ngetattr\n(cbuiltins\nint\nVsecret\ntR.", "(AttributeError)"),
    ],
)
def test_the_reason_names_what_pickle_lacks_and_no_value(body, named):
    reason = str(deliver(with_body(body, PICKLE)).problem)
    assert named in reason
    assert "secret" not in reason


def test_a_worker_that_holds_a_pickled_task_notes_its_call_signature(monkeypatch):
    monkeypatch.setattr(ConsumerHook, "_far_off", lambda *_: FarOff())
    monkeypatch.setattr(hook_module, "accepted_content", lambda *_, **__: {PICKLE})
    kept = deliver(with_body(pickle.dumps([[1], {"padding": ""}, {}]), PICKLE))
    assert kept.message.header.call_signature == '[1,"padding"]'


@pytest.mark.parametrize(("misses", "state"), [(0, State.PARKED), (MAX_BLIND_MISSES, State.FAILED)])
def test_workers_that_have_not_tried_a_body_are_not_awaited_for_ever(monkeypatch, misses, state):
    own, header = OwnCapabilities(CONSUMER), {HEADER: Header(misses=misses).dump()}
    kept = deliver(undecodable("known", "(JSONDecodeError)", **header), own)
    untried = OwnCapabilities(CONSUMER).current()
    assert classified(monkeypatch, kept, own.current(), untried).state == state


def classified(monkeypatch, kept, own, other):
    """With no patience, and one other worker."""
    no_cutoffs = SimpleNamespace(run=lambda *_: {})
    monkeypatch.setattr(classify.connections, "Database", lambda **_: no_cutoffs)
    registry = WorkerRegistry()
    registry._workers = {1: other}
    monkeypatch.setattr(classify, "WorkerRegistry", lambda: registry)
    with override_settings(CELERY_SAFEGUARDS={"MAX_REQUEUES": 0}):
        [row] = classify.Classifier(Environment(app), lambda: own).classify([kept])
    return row


def test_a_call_that_only_seems_to_fit_is_not_kept_for_ever(monkeypatch):
    own = OwnCapabilities(CONSUMER).current()
    kept = deliver(delivery("anything", kwargs={"self": 1}))
    assert own.can_run("anything", "q", kept.message.header.call_signature)
    assert classified(monkeypatch, kept, own, own).state == State.FAILED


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
