"""The sweep's connection to a Redis broker."""

import socket

from celery import Celery

from celery_safeguards.revocation.sweep import recovery
from celery_safeguards.revocation.sweep.broker import connect


def app_with(url, **options):
    return Celery(broker=url, broker_transport_options=options, set_as_current=False, fixups=[])


def test_the_users_timeouts_hold_and_ours_fill_the_gaps():
    app = app_with("sentinel://", socket_timeout=90, sentinel_kwargs={"socket_connect_timeout": 1})
    options = connect(app).transport_options
    assert (options["socket_timeout"], options["socket_connect_timeout"]) == (90, 10)
    assert options["sentinel_kwargs"] == {"socket_timeout": 10, "socket_connect_timeout": 1}
    assert "socket_connect_timeout" not in app.conf.broker_transport_options


def test_a_look_for_unfinished_sweeps_gives_up_on_a_redis_that_hangs():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"redis://127.0.0.1:{silent.getsockname()[1]}"
        assert not recovery.has_unfinished(app_with(url, socket_timeout=0.05, max_retries=0))
