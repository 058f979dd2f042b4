"""One run: load and faults, then rest, then the verdict."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tests.support.waiting import wait_until
from tools.chaos import checker, evidence, faults
from tools.chaos.checker import Verdict, Violation
from tools.chaos.cluster import Cluster, Node
from tools.chaos.options import Options

#: Seconds with no progress after which a run is given up.
PATIENCE = 90
#: Seconds for which the workers may stay busy after the load has ended.
MAX_DRAIN_SECONDS = 900
TICK = 0.5


class Stuck(Exception):
    pass


@dataclass
class Report:
    verdict: Verdict
    faults: Counter[str]
    #: The processes that ended by themselves, and were started again.
    exits: Counter[str]


def run(options: Options, directory: Path, say: Callable[[str], None] = print) -> Report:
    """`directory` gets the ledger and each process's log."""
    with contextlib.ExitStack() as cleanup:
        say("Starting the servers and the workers")
        return _Run(Cluster(options, directory, cleanup), say).report()


class _Run:
    def __init__(self, cluster: Cluster, say: Callable[[str], None]) -> None:
        self._cluster, self._options, self._say = cluster, cluster.options, say
        self._faults: Counter[str] = Counter()
        self._exits: Counter[str] = Counter()
        self._began = self._said_at = time.monotonic()

    def report(self) -> Report:
        cluster, unrest = self._cluster, []
        try:
            self._rounds() if self._options.rounds else self._load_and_faults()
            self._drain()
        except Stuck as stuck:
            unrest.append(str(stuck))
        for node in (*cluster.producers, *cluster.workers, *cluster.relays):
            node.kill()

        self._say("Checking")
        found = evidence.gather(cluster.database.execute, cluster.ledger)
        found.unrest = unrest
        once = self._options.mode == "once"
        verdict = checker.check(found, once=once)
        if Violation.LOST in verdict.violations:  # Only then is it worth the time.
            found.dropped = cluster.broker.dropped_calls()
            verdict = checker.check(found, once=once)
        return Report(verdict, self._faults, self._exits)

    def _load_and_faults(self) -> None:
        cluster, incidents = self._cluster, faults.plan(self._cluster)
        for number, incident in enumerate(incidents, 1):
            self._wait_for_tasks(self._options.tasks * number // (len(incidents) + 1))
            with contextlib.ExitStack() as mending:
                for fault in incident.faults:
                    cluster.ledger.record("fault", name=fault.name)
                    mending.enter_context(fault.context())
                    self._faults[fault.name] += 1
                time.sleep(incident.seconds)
            cluster.ledger.record("mended")
        self._wait_for_tasks(self._options.tasks)
        for producer in cluster.producers:
            producer.kill()

    def _wait_for_tasks(self, count: int) -> None:
        cluster = self._cluster
        nodes = [*cluster.producers, *cluster.workers, *cluster.relays]
        self._wait("the load", lambda: cluster.committed() >= count, cluster.committed, nodes)

    def _rounds(self) -> None:
        cluster = self._cluster
        processes = [producer.process for producer in cluster.producers]
        self._wait(
            "the rounds",
            lambda: not any(process.running for process in processes),
            cluster.committed,
            cluster.workers,
        )
        if any(process.wait() for process in processes):
            raise Stuck("a producer failed")

    def _drain(self) -> None:
        self._say("Deploying the new release everywhere, and waiting for rest")
        cluster, broker = self._cluster, self._cluster.broker
        consumers = [*cluster.workers, *cluster.relays]
        cluster.resume_all()
        deadline = time.monotonic() + MAX_DRAIN_SECONDS
        for worker in cluster.workers:
            if worker.release == "old":
                faults.stop_warmly(worker)
                worker.release = "new"
                worker.start()

        def seems_at_rest() -> bool:
            if time.monotonic() > deadline:
                raise Stuck(f"the workers were still busy after {MAX_DRAIN_SECONDS} s")
            if self._options.faults:
                broker.redeliver_abandoned()
            activity = self._activity()
            if broker.ready_messages() or cluster.kept_rows():
                return False
            time.sleep(1)
            return activity == self._activity()

        while True:
            self._wait("rest", seems_at_rest, self._activity, consumers)
            # Only with the workers gone does the broker show what they were holding.
            for node in consumers:
                node.kill()
            wait_until(broker.is_empty_of_workers)
            if not (broker.ready_messages() or cluster.kept_rows()):
                return
            for node in consumers:
                node.start()

    def _activity(self) -> int:
        return self._cluster.ledger.path.stat().st_size

    def _wait(
        self, what: str, is_done: Callable[[], bool], progress: Callable[[], int], nodes: list[Node]
    ) -> None:
        cluster, seen, seen_at = self._cluster, None, time.monotonic()
        while True:
            self._restart_the_dead(nodes)
            self._show_progress()
            if is_done():
                return
            if (current := progress()) != seen:
                seen, seen_at = current, time.monotonic()
            elif time.monotonic() - seen_at > PATIENCE:
                raise Stuck(
                    f"no progress towards {what} in {PATIENCE} s: the broker has "
                    f"{cluster.broker.ready_messages()} messages, the table {cluster.kept_rows()}"
                )
            time.sleep(TICK)

    def _restart_the_dead(self, nodes: list[Node]) -> None:
        for node in nodes:
            if not node.process.running:
                self._cluster.ledger.record("exited", name=node.name, code=node.process.wait())
                self._exits[node.name] += 1
                node.start()

    def _show_progress(self) -> None:
        if (now := time.monotonic()) - self._said_at >= 10:
            self._said_at = now
            self._say(
                f"{now - self._began:5.0f} s: {self._cluster.committed():,} tasks committed, "
                f"{self._cluster.broker.ready_messages():,} queued, {self._faults.total()} faults"
            )
