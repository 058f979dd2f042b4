"""No test in this folder can start a server, so `make quick` needs none."""

import pytest

from tests.support.servers.base import FORBIDDEN, FORBIDDEN_VARIABLE


@pytest.fixture(scope="session")
def servers():
    """In place of the shared servers, which an integration test may have started already."""
    raise RuntimeError(FORBIDDEN)


def _without_servers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(FORBIDDEN_VARIABLE, "1")
        return (yield)


# Hooks, since a fixture would miss imports and the fixtures of a wider scope.
@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return (yield from _without_servers())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from _without_servers())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from _without_servers())
