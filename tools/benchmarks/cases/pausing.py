"""What a worker pays to pause a scope's tasks and to resume them, and how long others then wait."""

from collections import defaultdict
from time import monotonic, sleep

from tests.support.waiting import wait_until
from tools.benchmarks.cases import working
from tools.benchmarks.contenders import OURS
from tools.benchmarks.lab import Lab
from tools.benchmarks.queues import verify
from tools.benchmarks.sites import MAX_JOB_SECONDS, Site

IN_ONE_SCOPE = OURS.but("one scope", kind="in_one_scope")
#: Seconds after a resume at which another task is sent.
OTHER_AFTER = 2


def pause_and_resume(lab: Lab) -> None:
    per_task, waits = defaultdict(list), defaultdict(list)
    for size in (1000, lab.scaled(5000)):
        with lab.sites([IN_ONE_SCOPE], pool="prefork") as [site]:
            working.run(site, 10)
            per_task[f"never paused, of {size:,}"].append(working.run(site, size)["time"])
            pausing, resuming, first, other = _pause_and_resume(site, size)
        per_task[f"into the table, of {size:,}"].append(pausing / size)
        per_task[f"from the resume to the last, of {size:,}"].append(resuming / size)
        waits[f"from the resume to the first start, of {size:,}"].append(first)
        waits[f"another task, during the resume of {size:,}"].append(other)
    lab.report.table("A worker's time per no-op task", per_task, against=())
    lab.report.table("Waits", waits, "ms", against=())


def _pause_and_resume(site: Site, size: int) -> tuple[float, float, float, float]:
    serials, call = site.serials(size), site.agent.call
    call("set_paused", True)
    with site.worker.paused():
        call("send", serials, kind=site.contender.kind, per_transaction=1000)
    began = monotonic()
    _wait(site, lambda: call("count_rows", "paused") == size)
    pausing, began = monotonic() - began, monotonic()

    call("set_paused", False)
    wait_until(lambda: call("has_started"), show=site.logs)
    first = monotonic() - began
    sleep(OTHER_AFTER)
    path, sent_at = site.directory / "other.json", monotonic()
    early = call("report_so_far", str(path))
    _wait(site, lambda: not call("count_pending"))
    resuming = monotonic() - began

    rest = call("report_so_far", f"{path}.rest")
    verify(site.label, serials, early["ran"] + rest["ran"])
    return pausing, resuming, first, early["ended_at"] - sent_at


def _wait(site: Site, condition) -> None:
    """Seldom, since counting takes the worker's processor."""
    wait_until(lambda: condition() or sleep(0.25), timeout=MAX_JOB_SECONDS, show=site.logs)
