"""The pytest plugin that sets up one mode around Celery's tests, and records how each one ends."""

import json
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import django
import pytest
from celery import Celery, exceptions
from celery.result import AsyncResult
from celery.signals import task_received
from celery.worker.request import Request
from django.db import connection, transaction

from tools.upstream.comparison import Evidence
from tools.upstream.settings import UPSTREAM

MODE = UPSTREAM["mode"]
TASKS = "t.integration.tasks"
SCOPE = "upstream"
TEST_TIMEOUT = 300
WAIT_TIMEOUT = 30

_counts: Counter[str] = Counter()


def pytest_load_initial_conftests() -> None:
    """Set Django up before Celery's conftest imports the test tasks."""
    sys.addaudithook(_refuse_other_servers)
    django.setup()
    if MODE == "scoped":
        with mock.patch("celery.shared_task", _scoped_task):
            import_module(TASKS)


def _refuse_other_servers(event: str, arguments: tuple[Any, ...]) -> None:
    # Celery's tests default to localhost's usual ports, where somebody's real servers may be.
    if event == "socket.connect" and list(arguments[1][:2]) not in UPSTREAM["addresses"]:
        raise PermissionError(f"{arguments[1]!r} is not one of this run's private servers.")


def _scoped_task(*function: Callable[..., Any], **options: Any) -> Any:
    from celery_safeguards import safe_task

    return safe_task(*function, scope=SCOPE, **options)


@pytest.hookimpl(trylast=True)  # After -k and --deselect.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    items[:] = items[UPSTREAM["shard"] :: UPSTREAM["shards"]]
    # Even on stock, the pool's log records no longer arrive once many other tests have run.
    items.sort(key=lambda item: "::test_trace_log_arguments::" not in item.nodeid)
    for item in items:
        _record(collected=item.nodeid)
        # One test's own limit is less than it sleeps. Without `func_only`, a retry has no limit.
        item.add_marker(pytest.mark.timeout(TEST_TIMEOUT, func_only=True), append=False)
        # One retry tells a flaky test from a broken one. Celery's five would take minutes.
        if item.get_closest_marker("flaky"):
            item.add_marker(pytest.mark.flaky(reruns=1, reruns_delay=2), append=False)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    outcome = report.outcome
    if hasattr(report, "wasxfail"):
        outcome = "xfailed" if report.skipped else "xpassed"
    is_test_itself = report.when == "call" and not isinstance(report, pytest.SubtestReport)
    if outcome != "passed" or is_test_itself:
        _record(test=report.nodeid, outcome=outcome)
    if outcome == "rerun":  # pytest's own summary leaves out why a test was retried.
        with Path(UPSTREAM["records"]).with_suffix(".retries.log").open("a") as log:
            print(report.nodeid, report.longreprtext, report.caplog, sep="\n", file=log)


@pytest.fixture(scope="session", autouse=True)
def _worker(request: pytest.FixtureRequest, celery_session_app: Celery) -> Iterator[None]:
    """Start Celery's test worker, and after the last test record what shows the mode."""
    if MODE != "stock":
        from celery_safeguards import SafeguardsStep, signals

        celery_session_app.steps["consumer"].add(SafeguardsStep)
        signals.deferred.connect(_count_deferred)
    task_received.connect(_count_received)
    request.getfixturevalue("celery_session_worker")
    yield
    _record(evidence=asdict(_probe(celery_session_app)))


@pytest.fixture(autouse=True)
def _wait_for_trace_logs(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Celery's check gives the pool's log record 10 ms to arrive, too little on a busy machine."""
    check = getattr(request.cls, "assert_trace_log", None)
    if check is None:
        return

    def check_until_it_holds(*arguments: Any) -> None:
        deadline = time.monotonic() + WAIT_TIMEOUT
        while time.monotonic() < deadline:
            with suppress(AssertionError):
                return check(*arguments)
        return check(*arguments)

    monkeypatch.setattr(request.cls, "assert_trace_log", check_until_it_holds)


@pytest.fixture(autouse=True)
def _wait_for_each_count(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Celery waits for the first of 42 errbacks, and expects the others to have run by then."""
    check = getattr(request.module, "await_redis_count", None)
    if check is None:
        return

    def check_once_counted(*arguments: Any, **options: Any) -> None:
        deadline = time.monotonic() + WAIT_TIMEOUT
        while options.get("timeout") == 0 and time.monotonic() < deadline:
            with suppress(exceptions.TimeoutError):
                return check(*arguments, **options)
        return check(*arguments, **options)

    monkeypatch.setattr(request.module, "await_redis_count", check_once_counted)


@pytest.fixture(autouse=True)
def _receive_once_the_test_waits(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch
) -> Iterator[None]:
    """These clear a flag after their call, and their worker's thread may have set it by then."""
    is_waiting, get = threading.Event(), AsyncResult.get

    def get_and_tell(*arguments: Any, **options: Any) -> Any:
        is_waiting.set()
        return get(*arguments, **options)

    def wait(**_: Any) -> None:
        is_waiting.wait(WAIT_TIMEOUT)

    if request.node.name.startswith("test_replaced_task_nesting_level"):
        monkeypatch.setattr(AsyncResult, "get", get_and_tell)
        task_received.connect(wait)
    yield
    task_received.disconnect(wait)


@pytest.fixture(autouse=True)
def _allow_for_load(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """A minute is too little for 1,000 tasks while every shard starts its worker."""
    if request.node.name.endswith("large_header"):
        monkeypatch.setattr(request.module, "TIMEOUT", TEST_TIMEOUT - 30)


def _count_deferred(**_: Any) -> None:
    _counts["deferred"] += 1


def _count_received(request: Request, **_: Any) -> None:
    _counts["received"] += 1
    _counts["scoped"] += SCOPE in request.request_dict.get("safeguards", "")


def _probe(app: Celery) -> Evidence:
    """Run one of Celery's test tasks from a transaction, which none of its tests opens."""
    with transaction.atomic():
        result = app.tasks[f"{TASKS}.add"].delay(1, 2)
    connection.close()
    assert result.get(timeout=WAIT_TIMEOUT) == 3
    (reply,) = app.control.broadcast("safeguards", reply=True, limit=1, timeout=WAIT_TIMEOUT)
    return Evidence(
        imported="celery_safeguards" in sys.modules,
        bootstep=any(view.get("enabled") for view in reply.values()),
        deferred=_counts["deferred"],
        received=_counts["received"],
        scoped=_counts["scoped"],
    )


def _record(**fields: object) -> None:
    # A line at a time, so that a process that dies leaves what it had done.
    with Path(UPSTREAM["records"]).open("a") as records:
        print(json.dumps(fields), file=records)
