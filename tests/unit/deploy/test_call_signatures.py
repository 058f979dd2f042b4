"""The calls whose signature a producer writes in our header."""

from datetime import datetime, timedelta, timezone

import pytest
from celery import Celery
from django.db import transaction

from celery_safeguards import safe_task
from celery_safeguards.message import HEADER, Header
from celery_safeguards.producer import plans

app = Celery(broker="memory://", set_as_current=False, fixups=[])
app.conf.task_default_queue = "signed"
MASK = {"kwargsrepr": "{'name': '***'}"}


@app.task(name="signed.plain", bind=True, shared=False)
def plain(self, *args, **kwargs):
    return self.request.headers


@safe_task(name="signed.safe")
def safe(*args, **kwargs):
    pass


@pytest.fixture
def received():
    with app.connection_for_write() as connection, connection.SimpleQueue("signed") as queue:

        def get():
            (message := queue.get(block=False)).ack()
            return message

        yield get
        queue.clear()


@pytest.mark.django_db(transaction=True)
def test_a_kwargsrepr_adds_the_keywords_to_a_plain_call_and_nothing_else(
    received, django_assert_num_queries
):
    plain.apply_async([1], {"token": "a secret"}, task_id="id")
    stock = received()
    with transaction.atomic(), django_assert_num_queries(0):
        plain.apply_async([1], {"token": "a secret"}, task_id="id", **MASK)
        masked = received()
    header = Header.load(masked.headers.pop(HEADER))
    assert header == Header(hidden=True, call_signature='[1,"token"]')
    assert (masked.body, masked.headers) == (stock.body, stock.headers | MASK)


@pytest.mark.django_db
def test_under_a_test_case_it_adds_nothing(received):
    plain.apply_async([1], **MASK)
    assert HEADER not in received().headers


def test_nor_in_eager_mode(monkeypatch):
    monkeypatch.setitem(app.conf, "task_always_eager", True)
    assert plain.apply_async([1], **MASK).get() is None


def test_arguments_of_the_wrong_type_get_celerys_error():
    with pytest.raises(TypeError, match="must be a list or tuple"):
        app.send_task("signed.plain", 5, **MASK)


@pytest.mark.parametrize(
    ("options", "written"),
    [
        ({}, None),
        ({"countdown": 86_400}, '[1,"force"]'),
        ({"eta": datetime.now(timezone.utc) + timedelta(days=1)}, '[1,"force"]'),
    ],
    ids=["now", "countdown", "eta"],
)
def test_a_call_that_may_be_held_has_its_signature(options, written):
    plan = plans.plan(safe.app, safe, safe.name, [1], {"force": True}, options)
    assert plan.header.call_signature == written
