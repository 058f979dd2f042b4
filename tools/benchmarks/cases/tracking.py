"""What tracking costs as the table grows, and how soon it notices a death."""

import tempfile
from time import monotonic, sleep

from tests.support.waiting import wait_until
from tools.benchmarks.cases import relaying, working
from tools.benchmarks.cases.relaying import OUR_RELAY
from tools.benchmarks.contenders import OURS, Contender
from tools.benchmarks.lab import Lab, Stack
from tools.benchmarks.report import Target
from tools.benchmarks.sites import Site, Worker

#: Seconds for which a worker is left to give its signs of life, before it is killed.
SETTLE_FOR = 2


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
            rounds = range(lab.rounds(5))
            samples[label] = [_kill_and_wait(site, is_remote) for _ in rounds]
    lab.report.table("From `kill -9` to the next start; target ≤ 3,500", samples, "ms", against=())


def _kill_and_wait(site: Site, is_remote: bool) -> float:
    """A worker with a temporary folder of its own is as one on another host."""
    starts = site.directory / f"starts-{site.serials(1).start}"
    starts.touch()
    folder = tempfile.mkdtemp(dir=site.directory) if is_remote else str(site.directory)
    doomed = site.deployment.start_worker(env={"TMPDIR": folder})
    site.agent.call("send_late", str(starts))
    wait_until(starts.read_text, show=site.logs)
    other = site.deployment.start_worker()
    sleep(SETTLE_FOR)
    killed_at = monotonic()
    doomed.kill()
    wait_until(lambda: len(starts.read_text().split()) == 2, show=site.logs)
    other.stop()
    return float(starts.read_text().split()[1]) - killed_at
