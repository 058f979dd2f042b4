"""What tracking costs as the table grows, and how soon it notices a death."""

from collections.abc import Sequence
from time import monotonic, sleep

from tests.support.waiting import wait_until
from tools.benchmarks.cases import relaying, working
from tools.benchmarks.cases.relaying import OUR_RELAY
from tools.benchmarks.contenders import OURS, Contender
from tools.benchmarks.lab import Lab, Stack
from tools.benchmarks.project import starts
from tools.benchmarks.queues import verify
from tools.benchmarks.report import Samples, Target
from tools.benchmarks.sites import Site, Worker

#: Seconds for which a worker is left to give its signs of life, before it is killed.
SETTLE_FOR = 2
MAX_WAIT = 120


def beside_ended(lab: Lab) -> None:
    # Under the cap, or the worker would prune them meanwhile.
    rows, tasks = lab.scaled(980_000), lab.scaled(400)

    def send(site: Site) -> dict[str, float]:
        serials = site.serials(tasks)
        seconds = site.agent.time("send", serials, per_transaction=1)
        site.verify_sent(serials)
        return {"time": seconds / tasks}

    def relay(site: Site) -> dict[str, float]:
        return {"time": 1 / relaying.drain(site, 5 * tasks)["rate"]}

    def work(site: Site) -> dict[str, float]:
        return working.run(site, tasks)

    for title, contender, measure in [
        ("Time per task, one in each transaction", OURS, send),
        ("A relay's time per row", OUR_RELAY, relay),
        ("A worker's time per no-op task", OURS, work),
    ]:
        crowded = contender.but(f"beside {rows:,} ended rows")
        with lab.sites([contender, crowded]) as sites:
            model = sites[1].serials(1)
            sites[1].agent.call("send", model, per_transaction=1)
            sites[1].verify_sent(model)
            sites[1].agent.call("store_ended", rows)
            for site in sites if measure is work else ():
                site.worker = Worker(site, "prefork")
            times = lab.interleave(sites, measure, 12)["time"]
        targets = {crowded.label: Target(1.1)}
        lab.report.table(title, times, against=[contender.label], targets=targets)


def restart(lab: Lab) -> None:
    samples = {}
    for label, stack, is_remote in [
        ("PostgreSQL and Redis, on one host", Stack(), False),
        ("PostgreSQL and Redis", Stack(), True),
        ("MariaDB and RabbitMQ", Stack("mysql", "rabbitmq"), True),
    ]:
        contender: Contender = OURS.but(label)
        with lab.sites([contender], stack) as [site]:
            samples[label] = kill_and_wait([site], lab.rounds(5), is_remote)[site.label]
    lab.report.table("From `kill -9` to the next start; target ≤ 3,500", samples, "ms", against=())


def kill_and_wait(sites: Sequence[Site], rounds: int, is_remote: bool = True) -> Samples:
    """All sites at once, since they only wait. A round's survivor is the next to be killed."""
    samples: Samples = {site.label: [] for site in sites}

    def start_workers() -> None:
        for site in sites:
            site.worker = Worker(site, "prefork", is_remote=is_remote)
        for site in sites:
            site.worker.wait_until_ready()

    def wait_for_starts(site: Site, count: int) -> None:
        wait_until(lambda: starts.count(site.directory) >= count, timeout=MAX_WAIT, show=site.logs)

    start_workers()
    for serial in range(rounds):
        doomed, killed_at = [site.worker for site in sites], []
        for site in sites:
            site.agent.call("send", site.serials(1), kind="hanging", per_transaction=1)
            wait_for_starts(site, 2 * serial + 1)
        start_workers()
        # Or each kill would meet the same phase of a watcher's polls.
        sleep(SETTLE_FOR + serial / rounds)
        for worker in doomed:
            killed_at.append(monotonic())
            worker.process.kill()
        for site, moment in zip(sites, killed_at, strict=True):
            wait_for_starts(site, 2 * serial + 2)
            site.verify_finished()
            started = starts.read(site.directory)
            verify(site.label, 2 * [*range(serial + 1)], [each for each, _ in started])
            samples[site.label].append(started[-1][1] - moment)
    return samples
