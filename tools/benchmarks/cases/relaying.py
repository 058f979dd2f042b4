"""How fast a relay sends what a dead producer left behind."""

from collections.abc import Mapping, Sequence

from tools.benchmarks.contenders import JAIMINHO, OURS, OUTBOX, Contender
from tools.benchmarks.lab import DEFAULT_STACK, Lab, Stack
from tools.benchmarks.queues import WrongResult
from tools.benchmarks.report import Target
from tools.benchmarks.sites import Site

#: Its rows are due as soon as they are committed.
OUR_RELAY = OURS.but(CELERY_SAFEGUARDS={"RELAY_AFTER": 0})


def backlog(
    lab: Lab,
    contenders: Sequence[Contender],
    stack: Stack = DEFAULT_STACK,
    *,
    rows: int = 2000,
    rounds: int = 4,
    targets: Mapping[str, Target] | None = None,
) -> None:
    rows = lab.scaled(rows)

    def measure(site: Site) -> dict[str, float]:
        # jaiminho has no batches to fill, and would take most of the run.
        is_slow = site.contender.adapter == JAIMINHO.adapter
        return drain(site, min(rows, 300) if is_slow else rows)

    with lab.sites(contenders, stack) as sites:
        rates = lab.interleave(sites, measure, rounds, lambda site: drain(site, 20))["rate"]
    outboxes = [each.label for each in contenders if each.adapter == OUTBOX.adapter]
    title = f"Relay, from a backlog of {rows:,}"
    lab.report.table(title, rates, "rows/s", against=outboxes, targets=targets)


def crowded(lab: Lab, state: str) -> None:
    rows, others = lab.scaled(2000), lab.scaled(1_000_000)

    def measure(site: Site) -> dict[str, float]:
        return {**drain(site, rows), "idle": site.agent.time("relay", 0)}

    with lab.sites([OUR_RELAY, OUR_RELAY.but(f"beside {others:,} {state} rows")]) as sites:
        full = sites[1]
        model = full.serials(1)
        full.agent.call("leave_backlog", model)
        full.agent.call("store_messages", others, state)
        full.agent.call("relay", 1)
        full.verify_sent(model)
        figures = lab.interleave(sites, measure, 9)
        if (left := full.agent.call("count_rows", state)) != others:
            raise WrongResult(f"{left} of {others} {state} rows are left.")
    against = [OUR_RELAY.label]
    lab.report.table(
        f"Relay, from a backlog of {rows:,}", figures["rate"], "rows/s", against=against
    )
    lab.report.table("Time to find that nothing is due", figures["idle"], against=against)


def drain(site: Site, rows: int) -> dict[str, float]:
    serials = site.serials(rows)
    site.agent.call("leave_backlog", serials)
    # This also opens the connection again, before the clock starts.
    if (waiting := site.agent.call("waiting")) != rows:
        raise WrongResult(f"{site.label}: the backlog has {waiting} rows, not {rows}.")
    seconds = site.agent.time("relay", rows)
    site.verify_sent(serials)
    return {"rate": rows / seconds}
