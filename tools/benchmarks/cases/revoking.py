"""Whether `revoke` slows down with size."""

from collections.abc import Callable

from tools.benchmarks.contenders import OURS
from tools.benchmarks.lab import Lab
from tools.benchmarks.queues import WrongResult
from tools.benchmarks.sites import Site


def with_tasks_queued(lab: Lab) -> None:
    def fill(site: Site, count: int) -> None:
        site.agent.call("send", range(1), kind="scoped", per_transaction=1)
        site.queue.repeat_first(count)

    _compare(lab, "tasks queued", fill)


def with_scopes_stored(lab: Lab) -> None:
    def fill(site: Site, count: int) -> None:
        site.agent.call("revoke_each", site.serials(1))
        site.agent.call("store_scopes", count)

    _compare(lab, "scopes stored", fill)


def _compare(lab: Lab, what: str, fill: Callable[[Site, int], None]) -> None:
    many, calls = lab.scaled(1_000_000), lab.scaled(100)

    def measure(site: Site) -> dict[str, float]:
        return {"time": site.agent.time("revoke_each", site.serials(calls)) / calls}

    with lab.sites([OURS, OURS.but(f"{many:,} {what}")]) as sites:
        fill(sites[1], many)
        expected = [site.agent.call("count_scopes") for site in sites]
        times = lab.interleave(sites, measure, 15)["time"]
        for site, before in zip(sites, expected, strict=True):
            made = calls * (len(times[site.label]) + 1)  # One round was a warm-up.
            if (stored := site.agent.call("count_scopes") - before) != made:
                raise WrongResult(f"{site.label}: {made} calls stored {stored} cutoffs.")
    lab.report.table("Time for a transaction that calls `revoke`", times, against=[OURS.label])
