"""The fixtures of the integration tests, and the logs that a failure shows."""

import contextlib

import pytest
from pytest_celery import CeleryTestBackend, CeleryTestBroker

from tests.support.deployment import Deployment
from tests.support.nodes import LocalContainer
from tests.support.options import Options
from tests.support.servers import SharedServers

DEPLOYMENTS = pytest.StashKey[list[Deployment]]()
LOG_LINES_SHOWN = 150

SERVER_MARKERS = {
    "postgres": ["postgres"],
    "psycopg2": ["postgres"],
    "pool": ["postgres"],
    "pgbouncer": ["postgres", "pgbouncer"],
    "mysql": ["mariadb"],
    "redis": ["redis"],
    "rabbitmq": ["rabbitmq"],
    "quorum": ["rabbitmq"],
    "sqs": ["sqs"],
}


def options_of(item: pytest.Item) -> Options:
    """From the `deployment` markers, the nearest winning, then `database` and `broker` params."""
    options = Options()
    for marker in reversed(list(item.iter_markers("deployment"))):
        options = options.but(**marker.kwargs)
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return options.but(**{name: params[name] for name in ("database", "broker") if name in params})


@pytest.fixture(scope="session")
def servers():
    with SharedServers() as shared:
        yield shared


@pytest.fixture
def deploy(request, servers, tmp_path_factory):
    """`deploy(**options)` makes a `Deployment`, which ends with the test."""
    with contextlib.ExitStack() as cleanup:

        def deploy(**changes):
            options = options_of(request.node).but(**changes)
            deployment = Deployment(options, servers, tmp_path_factory.mktemp("site"), cleanup)
            request.node.stash.setdefault(DEPLOYMENTS, []).append(deployment)
            return deployment

        yield deploy


@pytest.fixture
def site(deploy):
    return deploy()


@pytest.fixture
def celery_broker(site):
    return CeleryTestBroker(LocalContainer(site.broker.server, site.client.app.conf.broker_url))


@pytest.fixture
def celery_backend(site):
    url = site.client.app.conf.result_backend
    return CeleryTestBackend(LocalContainer(site.broker.redis, url))


@pytest.fixture
def celery_worker(site):
    return site.start_worker()


@pytest.fixture
def celery_setup_app(site):
    return site.client.app


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "deploy" in getattr(item, "fixturenames", ()):
            options = options_of(item)
            for kind in (options.database, options.broker, options.result_backend):
                for marker in SERVER_MARKERS.get(kind, []):
                    item.add_marker(marker)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed:
        for deployment in item.stash.get(DEPLOYMENTS, []):
            for process in deployment.processes:
                lines = process.logs().splitlines()[-LOG_LINES_SHOWN:]
                report.sections.append((str(process.log), "\n".join(lines)))
            report.sections.append((str(deployment.ledger.path), deployment.ledger.tail()))
    return report
