"""What a producer pays."""

from collections.abc import Mapping, Sequence
from statistics import median

from tools.benchmarks.contenders import CONTROL, OURS, STOCK, Contender
from tools.benchmarks.lab import DEFAULT_STACK, Lab, Stack
from tools.benchmarks.queues import verify
from tools.benchmarks.report import Target
from tools.benchmarks.sites import Site

#: An outbox polls once a second. Tasks spread over a second meet each phase of that equally.
PACED_TASKS = 50
PACED_INTERVAL = 1 / PACED_TASKS


def send(
    lab: Lab,
    contenders: Sequence[Contender],
    stack: Stack = DEFAULT_STACK,
    *,
    per_transaction: int = 1,
    tasks: int = 100,
    rounds: int = 20,
    size: int = 0,
    producers: int = 1,
    against: Sequence[str] = (STOCK.label,),
    targets: Mapping[str, Target] | None = None,
) -> None:
    """Time per task, from the first BEGIN to the return of the last `atomic` block."""
    tasks = lab.scaled(tasks)
    per_transaction = min(per_transaction, tasks)

    def measure(site: Site) -> dict[str, float]:
        serials = site.serials(tasks * producers)
        options = {"kind": site.contender.kind, "per_transaction": per_transaction, "size": size}
        for number, agent in enumerate(site.agents):
            agent.begin("timed", "send", serials[number::producers], **options)
        starts, ends = zip(*(agent.result() for agent in site.agents), strict=True)
        sending = max(ends) - min(starts)
        relaying = site.agent.time("relay", len(serials)) if site.contender.needs_relay else 0
        site.verify_sent(serials)
        return {"producer": sending / len(serials), "total": (sending + relaying) / len(serials)}

    with lab.sites(contenders, stack, agents=producers) as sites:
        figures = lab.interleave(sites, measure, rounds)
    samples = {}
    for site in sites:
        samples[site.label] = figures["producer"][site.label]
        if site.contender.needs_relay:
            samples[f"{site.label}, with its relay"] = figures["total"][site.label]
    title = f"Time per task, with one UPDATE and {per_transaction:,} in each transaction"
    if not per_transaction:
        title = "Time per task, outside a transaction"
    lab.report.table(title, samples, against=against, targets=targets)


def bulk(
    lab: Lab, contenders: Sequence[Contender], stack: Stack = DEFAULT_STACK, **options
) -> None:
    send(lab, contenders, stack, per_transaction=1000, tasks=1000, rounds=7, **options)


def single_and_bulk(
    lab: Lab, contenders: Sequence[Contender], stack: Stack = DEFAULT_STACK, **options
) -> None:
    send(lab, contenders, stack, rounds=12, **options)
    bulk(lab, contenders, stack, **options)


def huge_transaction(lab: Lab, *, tasks: int, rounds: int) -> None:
    tasks = lab.scaled(tasks)
    memory_before = {}

    def measure(site: Site, count: int = tasks) -> dict[str, float]:
        serials = site.serials(count)
        seconds = site.agent.time("send", serials, per_transaction=count)
        site.verify_sent(serials)
        return {"time": seconds / count}

    def warm_up(site: Site) -> None:
        measure(site, 10)
        memory_before[site.label] = site.agent.call("peak_memory")

    with lab.sites([STOCK, OURS]) as sites:
        times = lab.interleave(sites, measure, rounds, warm_up)["time"]
        growth = {
            site.label: [(site.agent.call("peak_memory") - memory_before[site.label]) / tasks]
            for site in sites
        }
    lab.report.table(f"Time per task, with {tasks:,} in one transaction", times)
    lab.report.table("Growth of the producer's peak memory, per task", growth, "bytes")


def send_nothing(lab: Lab) -> None:
    count = lab.scaled(200)

    def measure(site: Site) -> dict[str, float]:
        return {
            statement: site.agent.time("send_nothing", count, writes=statement == "UPDATE") / count
            for statement in ("UPDATE", "SELECT")
        }

    def warm_up(site: Site) -> None:
        # As in a real process, the connection has sent a task before.
        serials = site.serials(1)
        site.agent.call("send", serials, per_transaction=1)
        site.verify_sent(serials)
        measure(site)

    with lab.sites([STOCK, CONTROL, OURS]) as sites:
        figures = lab.interleave(sites, measure, 25, warm_up)
    for statement, samples in figures.items():
        lab.report.table(f"Time for a transaction of one {statement} and no task", samples)


def latency(lab: Lab, contenders: Sequence[Contender], targets: Mapping[str, Target]) -> None:
    def measure(site: Site, count: int = lab.scaled(PACED_TASKS)) -> dict[str, float]:
        serials = site.serials(count)
        site.agent.begin("send_paced", serials, PACED_INTERVAL)
        arrivals = site.queue.watch(count)
        moments = dict(zip(serials, site.agent.result(), strict=True))
        site.verify_drained()
        verify(site.label, serials, [serial for serial, _ in arrivals] + site.queue.take_all())
        return {
            start: median(arrived_at - moments[serial][index] for serial, arrived_at in arrivals)
            for index, start in enumerate(["call", "block", "commit"])
        }

    with lab.sites(contenders) as sites:
        for site in sites:
            if site.contender.needs_relay:
                site.add_agent().call("relay_in_background")
        figures = lab.interleave(sites, measure, 5, lambda site: measure(site, 10))
    title = "Median time from the return of COMMIT until a consumer has the message"
    lab.report.table(title, figures["commit"], targets=targets)
    title = "The same from the end of the `atomic` block, which adds COMMIT and our INSERT"
    lab.report.table(title, figures["block"])
