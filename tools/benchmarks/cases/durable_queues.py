"""Beside the queues that give a like guarantee: procrastinate, django-ox and Relier."""

import subprocess
from collections.abc import Sequence
from dataclasses import replace
from statistics import median

from tools.benchmarks.cases import costs, tracking
from tools.benchmarks.cases.sending import PACED_INTERVAL, PACED_TASKS
from tools.benchmarks.contenders import OURS, OX, PROCRASTINATE, RELIER, STOCK, Contender
from tools.benchmarks.lab import Lab
from tools.benchmarks.report import Target
from tools.benchmarks.sites import Site

#: django-ox needs it, so all get it.
PYTHON = (3, 12)
#: The rivals all start a dead worker's task again, as we do with `acks_late`.
LATE = OURS.but("acks_late", kind="noted_late")
#: As its manual writes tasks. A plain function costs it a thread.
ASYNC_RELIER = RELIER.but("async", kind="noted_async")
RIVALS = [*(each.but(kind="noted") for each in (PROCRASTINATE, OX, RELIER)), ASYNC_RELIER]
EVERYONE = [STOCK.but(kind="noted"), OURS.but(kind="noted"), LATE, *RIVALS]
#: As their manuals have them, these two take five to ten minutes.
QUICK_PROCRASTINATE = PROCRASTINATE.but("looking each second", RETRY_STALLED_CRON="* * * * * *")
QUICK_OX = replace(OX.but("LOCK_TIMEOUT 15"), worker=(*OX.worker, "--lock-timeout=15"))


def speed(lab: Lab) -> None:
    tasks = lab.scaled(300)

    def apart(site: Site) -> dict[str, float]:
        serials = site.serials(tasks)
        with site.worker.paused():
            call = site.agent.time("send", serials, kind=site.contender.kind, per_transaction=1)
        moments = site.wait_for_starts(serials).values()
        call, worker = call / tasks, (max(moments) - min(moments)) / (tasks - 1)
        return {"call": call, "worker": worker, "whole": call + worker}

    def paced(site: Site) -> dict[str, float]:
        serials = site.serials(lab.scaled(PACED_TASKS))
        sent = site.agent.call("send_paced", serials, PACED_INTERVAL, [site.contender.kind])
        started = site.wait_for_starts(serials)
        return {
            name: median(started[n] - each[index] for n, each in zip(serials, sent, strict=True))
            for index, name in enumerate(["call", "block", "commit"])
        }

    with lab.sites(_on_one_python(lab, EVERYONE), pool="prefork") as sites:
        times = lab.interleave(sites, apart, 7, lambda site: costs.whole_task(site, 20))
        waits = lab.interleave(sites, paced, 3, lambda site: None)

    against, twice = [OURS.label, LATE.label, STOCK.label], Target(2, is_floor=True)
    for title, samples, beaten in [
        ("The call: one UPDATE and one task in each transaction", times["call"], []),
        ("A worker's time per no-op task", times["worker"], RIVALS),
        ("The whole task: the sum of those", times["whole"], [PROCRASTINATE, RELIER, ASYNC_RELIER]),
        ("Median wait from the return of COMMIT to the start", waits["commit"], []),
        ("Median wait from the transaction's beginning to the start", waits["call"], []),
    ]:
        targets = {each.label: twice for each in beaten}
        lab.report.table(title, samples, against=against, targets=targets)


def cost(lab: Lab) -> None:
    costs.count(lab, _on_one_python(lab, EVERYONE), lab.scaled(1000))


def restart(lab: Lab) -> None:
    with lab.sites(_on_one_python(lab, [LATE, QUICK_PROCRASTINATE, QUICK_OX, RELIER])) as sites:
        samples = tracking.kill_and_wait(sites, lab.rounds(2))
    title = "From `kill -9` to the next start, on a worker as on another host"
    lab.report.table(title, samples, "ms", against=[LATE.label])


def _on_one_python(lab: Lab, contenders: Sequence[Contender]) -> list[Contender]:
    if not lab.has_rivals:
        return list(contenders)
    contenders = [replace(each, min_python=PYTHON) for each in contenders]
    version = subprocess.check_output([contenders[0].python(), "--version"], text=True)
    lab.report.note(f"All run on {version.strip()}.")
    return contenders
