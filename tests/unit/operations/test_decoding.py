"""The commands decode only what is known to be data."""

import json
import pickle
import tracemalloc
from uuid import uuid4

import msgpack
import pytest
from celery.backends.cache import CacheBackend
from kombu import compression, serialization

from celery_safeguards.message import accepted_content
from tests.project.celery import app
from tests.support.operations import Bomb, listed, safeguards, store

pytestmark = [pytest.mark.django_db(databases="__all__"), pytest.mark.usefixtures("tables")]

WORKFLOW = {"chain": [{"task": "shop.ship", "options": {"task_id": "tail"}}]}


@pytest.fixture(autouse=True)
def nothing_is_unpickled():
    Bomb.loaded.clear()
    app.backend.forget("tail")
    yield
    loaded, Bomb.loaded[:] = Bomb.loaded[:], []
    assert loaded == []


@pytest.fixture
def register(monkeypatch, settings):
    """Register and accept a serializer that wraps pickle, for one test."""
    for table in ("_encoders", "_decoders", "type_to_name", "name_to_type"):
        copy = dict(getattr(serialization.registry, table))
        monkeypatch.setattr(serialization.registry, table, copy)

    def register(name, content_type):
        serialization.register(name, pickle.dumps, pickle.loads, content_type, "binary")
        settings.CELERY_ACCEPT_CONTENT = ["json", name]

    return register


def stored(body, content_type, codec=None):
    fields = {"body": body, "content_type": content_type, "content_encoding": "binary"}
    if codec:
        fields["body"], codec = compression.compress(body, codec)
        fields["headers"] = {"compression": codec}
    return store("parked", message=fields)


def arguments(task_id):
    return safeguards("show", task_id, "--arguments", "--json").json[0]["arguments"]


def assert_discarded_unread(task_id):
    assert "not shown" in arguments(task_id)
    assert "later steps" in safeguards("discard", task_id, "--no-input").err
    assert listed() == []


@pytest.mark.corner
@pytest.mark.parametrize(
    ("name", "registered_as", "sent_as"),
    [
        ("mine", "application/x-mine", "application/x-mine"),
        ("mine", "application/json", "application/json"),
        ("msgpack", "application/x-msgpack", "application/x-msgpack"),
        # kombu decodes these whatever is accepted. The first is how Celery signs messages.
        ("auth", "application/data", "application/data"),
        ("auth", "application/data", None),
        ("mine", "text/plain", "text/plain"),
    ],
)
def test_a_custom_serializer_is_never_called(register, name, registered_as, sent_as):
    register(name, registered_as)
    assert_discarded_unread(stored(pickle.dumps([[Bomb()], {}, {}]), sent_as))


def test_yaml_is_not_decoded(settings):
    settings.CELERY_ACCEPT_CONTENT = ["json", "yaml"]
    assert_discarded_unread(stored(b"[[&a [1], [*a, *a]], {}, {}]", "application/x-yaml"))


@pytest.mark.corner
@pytest.mark.parametrize("codec", [None, "gzip", "bzip2", "lzma"])
@pytest.mark.parametrize(
    ("dumps", "content_type"),
    [(json.dumps, "application/json"), (msgpack.packb, "application/x-msgpack")],
)
def test_data_is_decoded(settings, codec, dumps, content_type):
    settings.CELERY_ACCEPT_CONTENT = ["json", "msgpack"]
    task_id = stored(dumps([["plain"], {}, WORKFLOW]), content_type, codec)
    assert "plain" in arguments(task_id)
    safeguards("discard", task_id, "--no-input")
    assert app.AsyncResult("tail").state == "REVOKED"


def test_data_that_the_app_does_not_accept_is_not_decoded():
    assert accepted_content(app, data_only=True) == {"application/json"}


@pytest.mark.parametrize("content_type", ["application/json", "application/x-unknown"])
def test_a_body_that_expands_without_bound_is_not_read(content_type):
    task_id = stored(b" " * 2**26 + b"[[], {}, {}]", content_type, "gzip")
    tracemalloc.start()
    try:
        assert_discarded_unread(task_id)
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


@pytest.mark.corner
@pytest.mark.parametrize("content_type", ["application/x-mine", "application/data"])
def test_a_result_that_is_not_data_is_not_read(register, monkeypatch, content_type):
    register("mine", content_type)
    backend = CacheBackend(app, backend="memory://", serializer="mine")
    monkeypatch.setattr(type(app), "backend", backend)
    ended, failed, parked = str(uuid4()), store("failed"), store("parked")
    for task_id in (ended, failed):
        result = pickle.dumps({"status": "STARTED", "result": Bomb()})
        backend.set(backend.get_key_for_task(task_id), result)

    assert "Its result says" not in safeguards("show", ended, fails=True).error
    assert "not read here" in safeguards("discard", "--all", "--no-input").err
    assert listed() == []
    assert backend.get_state(parked) == "REVOKED"  # The project's own reading is as it was.
