"""Work that is seldom done, small and large: recovery, pruning and `signatures`."""

from collections import defaultdict
from time import monotonic, sleep

from tests.support.waiting import wait_until
from tools.benchmarks.cases.tracking import SETTLE_FOR
from tools.benchmarks.contenders import OURS
from tools.benchmarks.lab import Lab
from tools.benchmarks.project import starts
from tools.benchmarks.queues import WrongResult, verify
from tools.benchmarks.sites import MAX_JOB_SECONDS, Site

SMALL = 1000
#: Once it has an `acks_late` task, it takes no other.
ONE_AT_A_TIME = OURS.but(CELERY_WORKER_PREFETCH_MULTIPLIER=1)
TASK = """
@safe_task(scope="shop:{{shop_id}}")
def task_{number}(shop_id, order_id, note="", *, is_urgent=False): ...
"""


def recovery(lab: Lab) -> None:
    waits = {}
    for size in (SMALL, lab.scaled(100_000)):
        with lab.sites([ONE_AT_A_TIME], agents=2, pool="prefork") as [site]:
            first, last = _recover(site, size)
        waits[f"the first of {size:,}"], waits[f"all {size:,}"] = [first], [last]
    lab.report.table("From FLUSHALL until the queue has its tasks again", waits, "ms", against=())


def _recover(site: Site, size: int) -> tuple[float, float]:
    """The worker is kept busy with one task, so that the others stay in the queue."""
    site.agent.call("send", site.serials(1), kind="hanging", per_transaction=1)
    wait_until(lambda: starts.count(site.directory), show=site.logs)
    sleep(SETTLE_FOR)
    serials = site.serials(size)
    for number, agent in enumerate(site.agents):
        agent.begin("send", serials[number :: len(site.agents)], per_transaction=1000)
    for agent in site.agents:
        agent.result()
    site.verify_drained()
    if (queued := len(site.queue)) != size:
        raise WrongResult(f"{queued} of {size} tasks are in the queue.")

    emptied_at = monotonic()
    site.queue.empty_server()
    wait_until(lambda: len(site.queue), timeout=MAX_JOB_SECONDS, show=site.logs)
    first = monotonic() - emptied_at
    wait_until(lambda: len(site.queue) >= size, timeout=MAX_JOB_SECONDS, show=site.logs)
    last = monotonic() - emptied_at
    site.verify_drained()
    site.worker.process.kill()  # Or it would send again what the check takes.
    verify(site.label, serials, site.queue.take_all())
    return first, last


def pruning(lab: Lab) -> None:
    times = {}
    for size in (SMALL, lab.scaled(200_000)):
        with lab.sites([OURS]) as [site]:
            model, call = site.serials(1), site.agent.call
            call("send", model, per_transaction=1)
            site.verify_sent(model)
            call("store_ended", size, days_ago=2)
            times[f"a worker's pruning of {size:,} ended rows"] = [site.agent.time("prune_ended")]
            call("store_messages", size, "failed", days_ago=2)
            times[f"`prune` of {size:,} failed rows"] = [
                site.agent.time("command", "prune", "--older-than=1d")
            ]
            if (left := call("count_rows", "succeeded") + call("count_rows", "failed")) != 0:
                raise WrongResult(f"{left} rows were not pruned.")
    lab.report.table("Time, without process start", times, "ms", against=())


def signatures(lab: Lab) -> None:
    times = defaultdict(list)
    for size in (10, lab.scaled(SMALL)):
        with lab.sites([OURS]) as [site]:
            tasks = "".join(TASK.format(number=number) for number in range(size))
            source = f"from celery_safeguards import safe_task\n{tasks}"
            (site.directory / "many_tasks.py").write_text(source)
            site.agent.call("load", "many_tasks")
            for number in range(lab.rounds(5)):
                path = site.directory / f"signatures-{number}"
                for option in ("--write", "--check"):
                    seconds = site.agent.time("command", "signatures", option, f"--file={path}")
                    times[f"{option}, {size:,} tasks"].append(seconds)
                if (found := path.read_text().count("many_tasks.task_")) != size:
                    raise WrongResult(f"The file has {found} of {size} tasks.")
    lab.report.table("`signatures`, without process start", times, "ms", against=())
