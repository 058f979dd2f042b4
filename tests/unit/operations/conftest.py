import pickle

import pytest

from celery_safeguards.message import PICKLE
from tests.project.celery import app
from tests.support.operations import Bomb, ElsewhereRouter, store


@pytest.fixture
def tables(request, settings):
    """Both databases of pytest's own process, behind a router that we must ignore."""
    request.getfixturevalue("db")
    settings.DATABASE_ROUTERS = [ElsewhereRouter()]
    app.set_current()


@pytest.fixture
def pickled(tables, settings):
    """The id of a parked task whose body must never be loaded, though the app accepts pickle."""
    settings.CELERY_ACCEPT_CONTENT = ["json", "pickle"]
    assert "pickle" in app.conf.accept_content
    body = pickle.dumps([[Bomb()], {}, {}])
    yield store(
        "parked", message={"body": body, "content_type": PICKLE, "content_encoding": "binary"}
    )
    assert Bomb.loaded == []
