"""Whether tables, indexes and the cost of a task level off under a steady load."""

from collections import defaultdict

from tools.benchmarks.contenders import OURS
from tools.benchmarks.lab import Lab, Stack
from tools.benchmarks.meter import Meter, cpu_seconds, per_task
from tools.benchmarks.queues import verify
from tools.benchmarks.sites import Site

RATE = 20
#: Seconds between readings, and `KEEP_FOR`. As PostgreSQL's checkpoints are, so each has one.
PERIOD = 300
PERIODS = 12
KINDS = ("task", "scoped", "task", "in_one_scope")
PREFIX = "celery_safeguards_"


def steady(lab: Lab) -> None:
    period = lab.scaled(PERIOD)
    tasks, sizes = period * RATE, defaultdict(list)
    contender = OURS.but(CELERY_SAFEGUARDS={"KEEP_FOR": period})
    lab.report.note(
        f"{RATE} transactions a second, each of one UPDATE and one task, of which half are scoped. "
        f"KEEP_FOR is {period} s. Costs are per task, with the transaction and all idle work."
    )
    with lab.sites([contender], Stack(counting=True), pool="prefork") as [site]:
        meter = Meter(site)

        def read() -> dict[str, float]:
            return {**meter.read(), "worker cpu": cpu_seconds(site.worker.process.pid)}

        _load(site, RATE)
        before = read()
        for number in range(1, lab.rounds(PERIODS) + 1):
            _load(site, tasks)
            after = read()
            cost, before = per_task(before, after, tasks), after
            ours = {name: size for name, size in meter.sizes().items() if name.startswith(PREFIX)}
            for name, size in ours.items():
                sizes[name.replace(PREFIX, "")].append(size)
            line = {"seconds": f"{number * period:,}", **_figures(site, ours, cost)}
            if number == 1:
                lab.report.note("  ".join(line))
            lab.report.note("  ".join(cell.rjust(len(title)) for title, cell in line.items()))
    lab.report.note("kB of each table and index that changed, at each reading:")
    for name, readings in sizes.items():
        if len(set(readings)) > 1:
            lab.report.note(f"{name:40}" + "".join(f"{size / 1000:8,.0f}" for size in readings))


def _load(site: Site, tasks: int) -> None:
    serials = site.serials(tasks)
    site.agent.call("send_paced", serials, 1 / RATE, KINDS)
    site.verify_drained()
    report = site.agent.call("report_so_far", str(site.directory / f"run-{serials.start}.json"))
    verify(site.label, serials, report["ran"])


def _figures(site: Site, sizes: dict[str, int], cost: dict[str, float]) -> dict[str, str]:
    tables = [name for name in sizes if " " not in name]
    rows = {
        table: site.deployment.database.execute(f"SELECT COUNT(*) FROM {table}")[0][0]
        for table in tables
    }
    messages, table_bytes = rows.pop(f"{PREFIX}message"), sum(sizes[table] for table in tables)
    return {
        "messages": f"{messages:,}",
        "other rows": f"{sum(rows.values()):,}",
        "tables, kB": f"{table_bytes / 1000:,.0f}",
        "indexes, kB": f"{(sum(sizes.values()) - table_bytes) / 1000:,.0f}",
        "WAL bytes": f"{cost['wal']:,.0f}",
        "buffers": f"{cost['buffers']:.1f}",
        "statements": f"{cost['statements']:.2f}",
        "PostgreSQL, µs": f"{cost['database cpu'] * 1e6:,.0f}",
        "worker, µs": f"{cost['worker cpu'] * 1e6:,.0f}",
    }
