"""What a task costs PostgreSQL and Redis, from its call to its end."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from tools.benchmarks.contenders import OURS, STOCK, Contender
from tools.benchmarks.lab import Lab, Stack
from tools.benchmarks.meter import Meter, per_task
from tools.benchmarks.report import Samples
from tools.benchmarks.sites import Site, Worker

#: Producers, and pool processes, that keep two cores busy.
AT_ONCE = 2
TABLES = {
    "statements": ("Statements, with the caller's BEGIN, UPDATE and COMMIT", "per task"),
    "wal": ("Write-ahead log", "bytes"),
    "growth": ("Growth of tables and indexes, before a vacuum", "bytes"),
    "kept": ("What stays in tables and indexes, after VACUUM FULL", "bytes"),
    "database cpu": ("PostgreSQL's processor time", "µs"),
    "redis commands": ("Redis commands", "per task"),
    "redis memory": ("What stays in Redis", "bytes"),
}


def capacity(lab: Lab) -> None:
    contenders = [
        STOCK.but(kind="noted"),
        OURS.but(kind="noted"),
        OURS.but("scoped", kind="noted_scoped"),
        OURS.but("acks_late", kind="noted_late"),
    ]
    figures = count(lab, contenders, lab.scaled(4000), AT_ONCE)
    for label, times in figures["database cpu"].items():
        if seconds := median(times):
            lab.report.note(f"{label}: {1 / seconds:,.0f} for each processor second of PostgreSQL")


def count(
    lab: Lab, contenders: Sequence[Contender], tasks: int, at_once: int = 1
) -> dict[str, Samples]:
    """One contender at a time, since the server has one log."""
    figures: dict[str, Samples] = defaultdict(dict)
    for contender in contenders:
        with lab.sites([contender], Stack(counting=True), agents=at_once) as sites:
            for site in sites:
                site.worker = Worker(site, "prefork", at_once)
                for name, value in _count(site, tasks).items():
                    figures[name][site.label] = [value]
    for name, (title, unit) in TABLES.items():
        lab.report.table(f"{title}, over {tasks:,} tasks", figures[name], unit, against=())
    title = f"From the first call to the last task; producers and tasks at once: {at_once}"
    lab.report.table(title, figures["rate"], "tasks/s")
    return figures


def whole_task(site: Site, tasks: int) -> float:
    """Seconds per task, from the first call to the last task, while the worker runs."""
    serials, options = site.serials(tasks), {"kind": site.contender.kind, "per_transaction": 1}
    for number, agent in enumerate(site.agents):
        agent.begin("timed", "send", serials[number :: len(site.agents)], **options)
    began_at = min(agent.result()[0] for agent in site.agents)
    return (max(site.wait_for_starts(serials).values()) - began_at) / tasks


def _count(site: Site, tasks: int) -> dict[str, float]:
    meter = Meter(site)
    whole_task(site, 20)
    size, in_redis = meter.compact(), meter.redis_bytes()
    before = meter.read()
    seconds = whole_task(site, tasks)
    after = {**meter.read(), "growth": sum(meter.sizes().values()) - size}
    after |= {"kept": meter.compact() - size, "redis memory": meter.redis_bytes() - in_redis}
    return {**per_task(before, after, tasks), "rate": 1 / seconds}
