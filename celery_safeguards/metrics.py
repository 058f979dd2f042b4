"""Prometheus metrics. Needs the `prometheus` extra; nothing else in the package imports it."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, partial
from threading import RLock
from typing import TYPE_CHECKING, Any, TypeAlias

from django.http import HttpRequest, HttpResponse

from celery_safeguards import signals
from celery_safeguards.utils import log
from celery_safeguards.utils.text import printable

if TYPE_CHECKING:
    from celery_safeguards.operations.flow import Flow
    from celery_safeguards.operations.status import GroupLine, StateLine, Status

try:
    import prometheus_client
    from prometheus_client.core import GaugeMetricFamily, Metric
    from prometheus_client.exposition import choose_encoder
    from prometheus_client.multiprocess import MultiProcessCollector
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError("Metrics need `pip install 'celery-safeguards[prometheus]'`.") from error

__all__ = ["Backlog", "install", "serve", "view"]

PREFIX = "celery_safeguards_"
DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
#: Anyone who can publish can invent names, so pairs of task and queue past this count are "other".
MAX_PAIRS = 500
OTHER = ("other", "other")
#: A value for each set of labels.
Series: TypeAlias = dict[tuple[str, ...], float]

_EVENTS = {
    "deferred": "Tasks that waited for their transaction's commit.",
    "sent": "Tasks that their caller handed to the broker.",
    "relayed": "Waiting and held tasks that a relay handed to the broker.",
    "parked": "Times that a worker stored a task that it could not run.",
    "requeued": "Times that a relay put a parked task back on its queue.",
    "given_up": "Tasks that were given up on, or lost.",
    "skipped": "Tasks that were not run, on purpose.",
    "revoked": "Cutoffs that were committed.",
    "paused": "Pauses of a scope that were committed.",
    "resumed": "Resumes of a scope that were committed.",
    "suspended": "Times that a worker stored a task since its scope was paused.",
}
_LABELS = {"skipped": ("task", "queue", "cause"), "revoked": (), "paused": (), "resumed": ()}


class _Counters(Collector):
    def __init__(self) -> None:
        self.has_forked = False
        self._pairs: set[tuple[str, str]] = set()
        self._counters = {
            getattr(signals, name): prometheus_client.Counter(
                PREFIX + name, text, _LABELS.get(name, ("task", "queue"))
            )
            for name, text in _EVENTS.items()
        }
        # A pool process forked while a relay thread counts would find the client's lock taken.
        self._lock = RLock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=lambda: self._lock.release(),
                after_in_child=lambda: setattr(self, "_lock", RLock()),
            )
        for event in self._counters:
            event.connect(self._count)

    def _before_fork(self) -> None:
        self._lock.acquire()
        self.has_forked = True

    def _count(self, signal: signals.Event, sender: str | None, **details: Any) -> None:
        counter = self._counters[signal]
        with self._lock:
            if "queue" in details:  # A scope is never a label.
                pair = (printable(str(sender)), printable(details["queue"]))
                cause = [details["cause"]] if signal is signals.skipped else []
                counter = counter.labels(*_capped(pair, self._pairs), *cause)
            counter.inc()

    def collect(self) -> list[Metric]:
        if os.environ.get(DIRECTORY_VARIABLE):
            everything = MultiProcessCollector(None).collect()  # type: ignore[no-untyped-call]
            return [metric for metric in everything if metric.name.startswith(PREFIX)]
        with self._lock:
            return [metric for counter in self._counters.values() for metric in counter.collect()]


def _capped(pair: tuple[str, str], seen: set[tuple[str, str]]) -> tuple[str, str]:
    if len(seen) < MAX_PAIRS:
        seen.add(pair)
    return pair if pair in seen else OTHER


class Backlog(Collector):
    """The gauges. Each scrape reads them from the database, so every process gives the same."""

    def describe(self) -> list[Metric]:
        return []  # Or registering would query.

    def collect(self) -> list[Metric]:
        # Not at the top: these import the models, and `celery.py` runs before Django is set up.
        from celery_safeguards.operations.flow import read_flow
        from celery_safeguards.operations.status import PROBLEMS, read_status
        from celery_safeguards.operations.storage import (
            OperationError,
            Storage,
            reporting_database_errors,
        )

        up = partial(_gauge, "up", "Whether the database could be read.")
        try:
            with reporting_database_errors():
                storage = Storage()
                status = read_status(storage, storage.namespace)
                flow = read_flow(storage)
        except OperationError as error:
            log.once(logging.WARNING, "metrics", "The backlog gauges are missing. %s", error)
            return [up({(): 0})]
        log.resolved("metrics")
        return [up({(): 1}), *_gauges(status, PROBLEMS), *_flow_gauges(flow)]


def _by_state(
    states: Iterable["StateLine"], groups: Iterable["GroupLine"]
) -> tuple[Series, Series]:
    """The counts, and the oldest ages."""
    totals: Series = defaultdict(float)
    ages: Series = defaultdict(float)
    pairs: set[tuple[str, str]] = set()
    for group in groups:
        series = (group.state, *_capped((group.task, group.queue), pairs))
        totals[series] += group.count
        ages[series] = max(ages[series], group.oldest_age)
    for line in states:
        if not line.count:  # So that a sum is 0, and not absent.
            totals[line.state, "", ""] = ages[line.state, "", ""] = 0
    return totals, ages


def _gauges(status: "Status", problem_kinds: Iterable[str]) -> Iterator[Metric]:
    labels = ("state", "task", "queue")
    totals, ages = _by_state(status.states, status.groups)
    yield _gauge("backlog", "Stored messages.", totals, labels)
    yield _gauge("oldest_age_seconds", "Age of the oldest stored message.", ages, labels)
    active, _ = _by_state(status.active_states, status.active_groups)
    yield _gauge("active", "Paused, queued and running tasks.", active, labels)
    yield _gauge("paused_scopes", "Scopes that are paused.", {(): status.paused_scopes})
    longest = max((each.paused_for for each in status.pauses), default=0)
    yield _gauge("oldest_pause_seconds", "Age of the oldest pause.", {(): longest})
    yield _gauge("overdue", "Messages that should long have been sent.", {(): status.overdue})
    yield _gauge("live_relays", "Workers and dedicated relays.", {(): len(status.relays)})
    text = "How long tasks have waited on a queue that nobody reads."
    yield _by_queue("unread_queue_seconds", text, status.unread_queues)
    kinds = {problem.kind for problem in status.problems}
    problems: Series = {(kind,): kind in kinds for kind in problem_kinds}
    yield _gauge("problem", "1 for what fails `safeguards status --check`.", problems, ("kind",))


def _flow_gauges(flow: "Flow") -> Iterator[Metric]:
    text = "How long the oldest task that no worker has received has been queued."
    yield _by_queue("oldest_queued_seconds", text, flow.oldest_queued)
    text = "Time from the queue to the start, of the tasks that succeeded lately."
    yield _by_queue("median_queued_seconds", text, flow.median_queued)
    errored: Series = defaultdict(float)
    pairs: set[tuple[str, str]] = set()
    for pair, count in flow.errored.items():
        errored[_capped(pair, pairs)] += count
    text = "Tasks that errored in the last five minutes."
    yield _gauge("recently_errored", text, errored or {("", ""): 0}, ("task", "queue"))


def _by_queue(name: str, text: str, seconds: dict[str, float]) -> Metric:
    longest = sorted(seconds, key=seconds.__getitem__, reverse=True)[:MAX_PAIRS]
    values: Series = {(printable(queue),): seconds[queue] for queue in longest}
    return _gauge(name, text, values or {("",): 0}, ("queue",))


def _gauge(name: str, text: str, values: Series, labels: tuple[str, ...] = ()) -> Metric:
    gauge = GaugeMetricFamily(PREFIX + name, text, labels=labels)
    for series, value in values.items():
        gauge.add_metric(series, value)
    return gauge


class _Scrape(Collector):
    def __init__(self, *, backlog: bool, is_one_of_many: bool = False) -> None:
        self._backlog, self._is_one_of_many = backlog, is_one_of_many

    def collect(self) -> Iterator[Metric]:
        counters = _counters()
        if os.environ.get(DIRECTORY_VARIABLE) or not (self._is_one_of_many or counters.has_forked):
            yield from counters.collect()
        else:
            template = "The counters are left out: with several processes, they need %s set."
            log.once(logging.ERROR, DIRECTORY_VARIABLE, template, DIRECTORY_VARIABLE)
        if self._backlog:
            yield from Backlog().collect()


_counters = cache(_Counters)


def install() -> None:
    """Start counting events, in prometheus_client's default registry. Call it in `celery.py`."""
    _counters()


def view(request: HttpRequest) -> HttpResponse:
    """A Django view with the counters and the gauges. It asks for no login."""
    encode, content_type = choose_encoder(request.headers.get("Accept", ""))
    scrape = _Scrape(backlog=True, is_one_of_many=bool(request.META.get("wsgi.multiprocess")))
    return HttpResponse(encode(_registry(scrape)), content_type=content_type)


def serve(port: int, address: str = "127.0.0.1", *, backlog: bool = True) -> None:
    """Serve the metrics from a thread, for a worker. `backlog=False` leaves out the gauges."""
    install()
    registry = _registry(_Scrape(backlog=backlog))
    server, _ = prometheus_client.start_http_server(port, address, registry)
    if hasattr(os, "register_at_fork"):
        # A pool process that outlived its worker would keep the port.
        os.register_at_fork(after_in_child=server.socket.close)


def _registry(scrape: _Scrape) -> prometheus_client.CollectorRegistry:
    registry = prometheus_client.CollectorRegistry()
    registry.register(scrape)
    return registry
