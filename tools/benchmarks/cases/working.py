"""What a worker pays."""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from time import monotonic, sleep

from tests.support.waiting import wait_until
from tools.benchmarks.contenders import OURS, Contender
from tools.benchmarks.lab import DEFAULT_STACK, Lab, Stack
from tools.benchmarks.queues import verify
from tools.benchmarks.report import Target
from tools.benchmarks.sites import MAX_JOB_SECONDS, Site, Worker

UNKNOWN = "unknown"
LOGGED_STATEMENT = re.compile(r"LOG:  (?:statement|execute [^:]*): (.*)")


def no_ops(
    lab: Lab,
    contenders: Sequence[Contender],
    stack: Stack = DEFAULT_STACK,
    *,
    pool: str = "prefork",
    targets: Mapping[str, Target] | None = None,
) -> None:
    tasks = lab.scaled(400)
    with lab.sites(contenders, stack, pool=pool) as sites:
        figures = lab.interleave(sites, lambda site: run(site, tasks), 12)
    lab.report.table(f"Time per no-op task, {pool} pool", figures["time"], targets=targets)
    lab.report.table("CPU time of the worker's processes, per task", figures["cpu"])


def parking(lab: Lab) -> None:
    known = OURS.but("no-op tasks")
    # The rows stay parked, so the table grows through the rounds.
    settings = {"REQUEUE_DELAY": 3600, "ALL_TASKS": True}
    unknown = OURS.but("unknown tasks", kind=UNKNOWN, CELERY_SAFEGUARDS=settings)
    per_round = {known.label: lab.scaled(2000), unknown.label: lab.scaled(10_000)}
    memory_before = {}

    def warm_up(site: Site) -> None:
        run(site, lab.scaled(1000))
        memory_before[site.label] = site.worker.memory()

    def measure(site: Site) -> dict[str, float]:
        figures = run(site, per_round[site.label])
        return {**figures, "memory": site.worker.memory() - memory_before[site.label]}

    with lab.sites([known, unknown], pool="prefork") as sites:
        figures = lab.interleave(sites, measure, 10, warm_up)
    times, growth = figures["time"][unknown.label], figures["memory"][unknown.label]
    title = f"Time per message, while {len(times) * per_round[unknown.label]:,} are parked"
    lab.report.table(title, figures["time"], against=[known.label])
    lab.report.note("Parking, round by round, µs: " + " ".join(f"{t * 1e6:.0f}" for t in times))
    lab.report.note("Growth of its memory, MB: " + " ".join(f"{m / 1e6:.1f}" for m in growth))


def idle(lab: Lab) -> None:
    seconds = lab.scaled(30)
    statements: Counter[str] = Counter()

    def measure(site: Site) -> dict[str, float]:
        already = len(lab.postgres.logs())
        sleep(seconds)
        logged = LOGGED_STATEMENT.findall(lab.postgres.logs()[already:])
        statements.update(logged)
        return {"rate": len(logged) / seconds}

    with lab.sites([OURS]) as [site]:
        name = site.deployment.database.names["default"]
        lab.postgres.execute(f"ALTER DATABASE {name} SET log_statement = 'all'")
        site.worker = Worker(site, "prefork")
        rates = lab.interleave([site], measure, 1, lambda site: run(site, 2))["rate"]
    title = f"Statements in the server's log, over {seconds} idle seconds"
    lab.report.table(title, rates, "queries/s", against=())
    for statement, count in statements.most_common(8):
        lab.report.note(f"{count:4} x {statement[:150]}")


def run(site: Site, count: int) -> dict[str, float]:
    """Queue tasks while the worker is stopped, then time it from the first to the last."""
    serials, kind = site.serials(count), site.contender.kind
    path = site.directory / f"run-{serials.start}.json"
    with site.worker.paused():
        site.agent.call("send_timed_run", serials, kind, str(path))
        cpu_before = site.worker.cpu_seconds()
    wait_until(
        lambda: path.exists() or not site.worker.process.running,
        f"the worker of {site.label} to finish",
        timeout=MAX_JOB_SECONDS,
        show=site.logs,
    )
    if not path.exists():
        raise RuntimeError(f"The worker of {site.label} exited:\n{site.logs()}")
    report = json.loads(path.read_text())
    if kind == UNKNOWN:
        wait_until(lambda: site.agent.call("count_rows", "parked") == serials.stop, show=site.logs)
        report["ended_at"] = monotonic()
    cpu = site.worker.cpu_seconds() - cpu_before
    verify(site.label, () if kind == UNKNOWN else serials, report["ran"])
    site.verify_plugin(report["has_plugin"])
    return {"time": (report["ended_at"] - report["started_at"]) / count, "cpu": cpu / count}
