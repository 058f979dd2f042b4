"""Run the example project under load and faults, and compare what was committed with what ran."""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tests.support.environment import isolate_this_process
from tests.support.servers import ServerMissing
from tools.chaos.brokers import BROKERS
from tools.chaos.databases import DATABASES
from tools.chaos.faults import NoSuchFault
from tools.chaos.options import Options
from tools.chaos.run import Report, run
from tools.chaos.verdict import Count, Violation

EXAMPLES_SHOWN = 5


def main(arguments: list[str] | None = None) -> int:
    options, keeps_logs = _parse(arguments)
    isolate_this_process()
    print(options)
    directory, began = Path(tempfile.mkdtemp(prefix="safeguards-chaos-")), time.monotonic()
    try:
        report = run(options, directory, partial(print, flush=True))
    except (ServerMissing, NoSuchFault, KeyboardInterrupt) as error:
        shutil.rmtree(directory)
        sys.exit(str(error) or "Interrupted.")
    _show(report)

    violations = report.verdict.violations
    if options.mode == "stock":
        has_passed = Violation.LOST in violations
        outcome = "Stock Celery lost tasks" if has_passed else "The checker found no loss"
    else:
        has_passed = not violations
        outcome = "No violation" if has_passed else "There were violations"
    print(
        f"\n{'PASSED' if has_passed else 'FAILED'}: {outcome} ({time.monotonic() - began:.0f} s)."
    )
    if has_passed and not keeps_logs:
        shutil.rmtree(directory)
    else:
        print(f"The ledger and the logs are in {directory}")
    return 0 if has_passed else 1


def _parse(arguments: list[str] | None) -> tuple[Options, bool]:
    parser = argparse.ArgumentParser(prog="python -m tools.chaos", description=__doc__)

    def add(name: str, help: str, **options: object) -> None:
        help = f"{help} (default: {getattr(Options, name)})"
        parser.add_argument(f"--{name}", help=help, default=argparse.SUPPRESS, **options)

    add("seed", "decides the faults and the load, but not the timing", type=int)
    add("broker", "Redis runs with its append-only file on", choices=BROKERS)
    add("database", "mysql is MariaDB, unless MySQL is among the test servers", choices=DATABASES)
    add(
        "mode",
        "once: the app's tasks have once=True; stock: no plugin, and the run must show losses",
        choices=["safeguards", "once", "stock"],
    )
    add("tasks", "commit at least this many", type=_at_least(1))
    add("faults", "spread this many over the run", type=_at_least(0))
    add("only", "the faults whose names contain one of these, as in freeze,Redis", type=_parts)
    add("rate", "tasks a second", type=_at_least(1))
    add("rounds", "instead: this many rounds of stop and start, with no fault", type=_at_least(1))
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes")
    given = vars(parser.parse_args(arguments))
    keeps_logs = given.pop("keep")
    if "rounds" in given:
        if given.keys() & {"tasks", "faults", "rate"}:
            parser.error("--rounds takes the place of --tasks, --faults and --rate")
        given["faults"] = 0
    return Options(**given), keeps_logs


def _parts(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if (number := int(text.replace(",", ""))) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return number

    return whole_number


def _show(report: Report) -> None:
    verdict = report.verdict
    sections = {
        f"Faults: {report.faults.total()}": dict(sorted(report.faults.items())),
        "Processes that ended by themselves": report.exits,
        "Counts": {count.value: verdict.counts[count] for count in Count},
        "Violations": {kind.value: len(verdict.violations.get(kind, ())) for kind in Violation},
    }
    for title, numbers in sections.items():
        if numbers:
            print(f"\n{title}", *(f"{n:>9,}  {name}" for name, n in numbers.items()), sep="\n")
    for kind, cases in verdict.violations.items():
        print(f"\n{kind.value.capitalize()}:", *cases[:EXAMPLES_SHOWN], sep="\n  ")


if __name__ == "__main__":
    sys.exit(main())
