"""One run: load and faults, then rest, then the verdict."""

import contextlib
import pickle
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.support.waiting import wait_until
from tools.chaos import checker, evidence, faults
from tools.chaos.cluster import Cluster, Node
from tools.chaos.options import Options
from tools.chaos.verdict import Verdict

#: Seconds with no progress after which a run is given up.
PATIENCE = 60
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
        for node in (*cluster.producers, *cluster.consumers):
            node.process.kill()

        self._say(f"{time.monotonic() - self._began:5.0f} s: checking")
        database = cluster.database
        found = evidence.gather(database.query, database.committed_at, cluster.ledger)
        found.records, found.unrest = cluster.records(), unrest
        verdict = checker.check(found, once=self._options.mode == "once")
        if verdict.violations:  # The database goes with the run.
            (cluster.directory / "evidence.pickle").write_bytes(pickle.dumps(found))
        return Report(verdict, self._faults, self._exits)

    def _load_and_faults(self) -> None:
        cluster, incidents = self._cluster, faults.plan(self._cluster)
        if any(fault.name == faults.SWITCHOVER for each in incidents for fault in each.faults):
            cluster.start_standby()
        for number, incident in enumerate(incidents, 1):
            self._wait_for_tasks(self._options.tasks * number // (len(incidents) + 1))
            with contextlib.ExitStack() as mending:
                for fault in incident.faults:
                    mending.enter_context(self._noted(fault))
                time.sleep(incident.seconds)
        self._wait_for_tasks(self._options.tasks)
        for producer in cluster.producers:
            producer.kill()

    @contextlib.contextmanager
    def _noted(self, fault: faults.Fault) -> Iterator[None]:
        ledger, began = self._cluster.ledger, time.time()
        facts = {"name": fault.name, "life": getattr(fault.target, "life", None)}
        ledger.record("fault", **facts)
        self._faults[fault.name] += 1
        with fault.context():
            yield
        ledger.record("mended", **facts, began=began, effects=fault.effects)

    def _wait_for_tasks(self, count: int) -> None:
        cluster = self._cluster
        nodes = [*cluster.producers, *cluster.consumers]
        self._wait("the load", lambda committed: committed >= count, cluster.committed, nodes)

    def _rounds(self) -> None:
        cluster = self._cluster
        processes = [producer.process for producer in cluster.producers]
        self._wait(
            "the rounds",
            lambda _: not any(process.running for process in processes),
            cluster.committed,
            cluster.workers,
        )
        if any(process.wait() for process in processes):
            raise Stuck("a producer failed")

    def _drain(self) -> None:
        self._say("Deploying the new release everywhere, and waiting for rest")
        cluster, broker = self._cluster, self._cluster.broker
        cluster.resume_all()
        deadline = time.monotonic() + MAX_DRAIN_SECONDS
        for worker in cluster.workers:
            if worker.variables["CHAOS_RELEASE"] == "old":
                faults.stop_warmly(worker)
                worker.variables["CHAOS_RELEASE"] = "new"
                worker.start()

        def seems_at_rest(activity: int) -> bool:
            if time.monotonic() > deadline:
                raise Stuck(f"the workers were still busy after {MAX_DRAIN_SECONDS} s")
            time.sleep(1)
            if activity != self._activity():
                return False
            open_rows = cluster.open_rows()
            # Any sooner, this would do the plugin's work for it.
            if self._options.faults and all(row["queue"] == evidence.SHARED for row in open_rows):
                broker.redeliver_abandoned()
            return not (open_rows or broker.ready_messages())

        while True:
            self._wait("rest", seems_at_rest, self._activity, cluster.consumers)
            # Only with the workers gone does the broker show what they were holding.
            for node in cluster.consumers:
                node.kill()
            wait_until(broker.is_empty_of_workers)
            if not (broker.ready_messages() or cluster.open_rows()):
                return
            for node in cluster.consumers:
                node.start()

    def _activity(self) -> int:
        return self._cluster.ledger.path.stat().st_size

    def _wait(
        self,
        what: str,
        is_done: Callable[[int], bool],
        progress: Callable[[], int],
        nodes: list[Node],
    ) -> None:
        cluster, seen, seen_at = self._cluster, None, time.monotonic()
        while True:
            self._restart_the_dead(nodes)
            self._show_progress()
            if is_done(current := progress()):
                return
            if current != seen:
                seen, seen_at = current, time.monotonic()
            elif time.monotonic() - seen_at > PATIENCE:
                rows = Counter(row["state"] for row in cluster.open_rows())
                raise Stuck(
                    f"no progress towards {what} in {PATIENCE} s: the broker has "
                    f"{cluster.broker.ready_messages()} messages, the table {dict(rows)}"
                )
            time.sleep(TICK)

    def _restart_the_dead(self, nodes: list[Node]) -> None:
        for node in nodes:
            if not node.process.running:
                node.note_gone(code=node.process.wait())
                self._exits[node.name] += 1
                node.start()

    def _show_progress(self) -> None:
        if (now := time.monotonic()) - self._said_at >= 10:
            self._said_at = now
            self._say(
                f"{now - self._began:5.0f} s: {self._cluster.committed():,} tasks committed, "
                f"{self._cluster.broker.ready_messages():,} queued, {self._faults.total()} faults"
            )
