"""What holds for every header, signature and history."""

import json
from dataclasses import replace
from time import monotonic
from types import SimpleNamespace

from celery import Celery
from django.test import override_settings
from hypothesis import given
from hypothesis import strategies as st

from celery_safeguards import checks
from celery_safeguards.db.capabilities import Capabilities, call_signature
from celery_safeguards.db.rows import State
from celery_safeguards.message import _VALID, Header, Message
from celery_safeguards.utils.timestamps import SECOND
from celery_safeguards.worker import patience
from celery_safeguards.worker.backlog import KeptMessage
from celery_safeguards.worker.capabilities import OwnCapabilities

NOW = 2_000_000_000 * SECOND
MESSAGE = Message("a", "id", "q", "[]", "application/json", "utf-8", {}, {}, None, "", "q", [])

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=4,
)
headers = st.dictionaries(st.sampled_from([*_VALID, "v", "later"]), values).map(json.dumps)


@given(headers | st.text())
def test_a_header_survives_being_written_and_read(header):
    loaded = Header.load(header)
    assert Header.load(loaded.dump()) == loaded


@given(*[st.none() | st.integers(-1, 2**64) | st.sampled_from([0, 2**63 - 1, 2**63])] * 2)
def test_the_usual_header_reads_the_same_however_it_is_spaced(token, stamp):
    text = Header(token=token, stamp=stamp).dump()
    assert Header.load(text) == Header.load(json.dumps(json.loads(text)))


@given(headers)
def test_whatever_its_header_says_a_message_fails_within_its_patience(header):
    message, now = replace(MESSAGE, header=Header.load(header)), NOW
    for _ in range(11):
        row = patience.next_row(message, "", now, is_runnable_elsewhere=False)
        if row.state == State.FAILED:
            return
        message = replace(message, header=Header.load(row.message.header.dump()))
        now += row.delay * SECOND
    raise AssertionError("still parked")


@given(st.lists(st.tuples(st.floats(0, 100), st.booleans()), min_size=15, max_size=40))
def test_a_message_fails_only_after_a_whole_patience_with_nobody_to_run_it(history):
    message, now, unserved, ids = MESSAGE, NOW, [], set()
    for seconds, is_runnable in history:
        now += round(seconds * SECOND)
        unserved = [] if is_runnable else [*unserved, now]
        row = patience.next_row(message, "", now, is_runnable)
        assert row.id == patience.next_row(message, "", now, is_runnable).id
        assert row.id not in ids
        is_spent = len(unserved) > 10 and now - unserved[0] >= 300 * SECOND
        assert (row.state == State.FAILED) == is_spent
        if is_spent:
            return
        assert row.delay >= 0.25
        ids.add(row.id)
        message = row.message


FUNCTIONS = [
    lambda: None,
    lambda a, b=1: None,
    lambda a, *rest: None,
    lambda a, *, b, c=1: None,
    lambda a=1, **options: None,
]
app = Celery(set_as_current=False, fixups=[])
for number, function in enumerate(FUNCTIONS):
    function.__name__ = f"function{number}"
    app.task(name=function.__name__, shared=False)(function)


@given(st.integers(0, 4), st.sets(st.sampled_from("abcd")))
def test_a_heartbeat_tells_exactly_which_calls_a_worker_can_run(count, keywords):
    consumer = SimpleNamespace(
        app=app,
        strategies=[function.__name__ for function in FUNCTIONS],
        task_consumer=SimpleNamespace(queues=[SimpleNamespace(name="q")]),
    )
    capabilities = Capabilities.load(OwnCapabilities(consumer).current().dump())
    args, kwargs = [0] * count, dict.fromkeys(keywords)
    for function in FUNCTIONS:
        try:
            fits = function(*args, **kwargs) is None
        except TypeError:
            fits = False
        assert capabilities.can_run(function.__name__, "q", call_signature(args, kwargs)) == fits


@override_settings(CELERY_SAFEGUARDS={"RENAMED": {"a": "b", "b": "a"}})
def test_a_cycle_of_renames_is_a_check_error():
    [error] = checks.check_settings()
    assert "a -> b -> a" in error.msg


def test_bounces_fall_at_every_moment_of_the_second_in_which_redis_workers_ask_anew():
    delays = [KeptMessage(None, MESSAGE, KeyError()).bounce_at - monotonic() for _ in range(1000)]
    assert {int(delay % 1 * 10) for delay in delays} == set(range(10))
