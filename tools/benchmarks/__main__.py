import argparse
import json
import os
import platform
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from time import monotonic

from tests.support.environment import isolate_this_process
from tools.benchmarks.cases import CASES, HEADLINE, LONG, QUEUES, SETS, WIDE
from tools.benchmarks.lab import Lab
from tools.benchmarks.profiling import Profiler

METHOD = """\
Private servers on loopback. Unless a case says otherwise: PostgreSQL with fsync, Redis with no
append-only file, psycopg 3, and no result backend. Stock is `delay_on_commit`, which is not
durable. After a warm-up, long-lived processes take turns in shuffled rounds, and every task must
arrive exactly once. Figures are medians of the rounds, with [quartiles]; ratios are taken within
each round. "stock, again" is a second stock process: its distance from 1 is noise.
tools/benchmarks/README.md has the whole method."""

QUICK_SCALE, QUICK_ROUNDS = 0.05, 2


def positive(kind: type) -> object:
    def number(text: str) -> float:
        if not 0 < (value := kind(text)) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return value

    return number


def parse_arguments() -> argparse.Namespace:
    listing = [
        f"{title} cases:\n" + "\n".join(f"  {n:17}{c.description}" for n, c in cases.items())
        for title, cases in [
            ("headline", HEADLINE),
            ("queues", QUEUES),
            ("wide", WIDE),
            ("long", LONG),
        ]
    ]
    parser = argparse.ArgumentParser(
        prog="python -m tools.benchmarks",
        description=METHOD,
        epilog="\n\n".join(listing),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("cases", nargs="*", help="case names, or headline (the default), queues, wide or all")
    add("--quick", action="store_true", help="a twentieth of each size, two rounds: a trial run")
    add("--scale", type=positive(float), help="multiply each size by this")
    add("--rounds", type=positive(int), help="this many rounds, in place of each case's own")
    add("--no-rivals", action="store_true", help="only stock Celery and us; installs nothing")
    add("--profile", action="store_true", help="run only our side, and print where its time goes")
    add("--json", type=Path, metavar="FILE", help="also write each round's figures here")
    arguments = parser.parse_args()
    names = [name for given in arguments.cases or ["headline"] for name in SETS.get(given, [given])]
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"no case {unknown[0]!r}: choose from {', '.join([*SETS, *CASES])}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no directory {arguments.json.parent}")
    arguments.cases = list(dict.fromkeys(names))
    return arguments


def describe_machine() -> str:
    packages = ", ".join(f"{n} {version(n)}" for n in ["celery", "kombu", "Django", "psycopg"])
    return (
        f"Python {platform.python_version()}, {packages}. {platform.system()} "
        f"{platform.machine()}, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f} at the start."
    )


def main() -> int:
    arguments = parse_arguments()
    isolate_this_process()
    machine, failed = describe_machine(), []
    print(METHOD, machine, sep="\n")
    if arguments.quick or arguments.scale or arguments.profile:
        print("This run is scaled or profiled: do not quote its figures.")
    lab = Lab(
        scale=arguments.scale or (QUICK_SCALE if arguments.quick else 1),
        rounds=arguments.rounds or (QUICK_ROUNDS if arguments.quick else None),
        rivals=not arguments.no_rivals,
        profiler=Profiler() if arguments.profile else None,
    )
    with lab:
        for name in arguments.cases:
            started_at = monotonic()
            lab.report.begin(name, CASES[name].description)
            try:
                CASES[name].run(lab)
            except Exception:
                traceback.print_exc()
                failed.append(name)
            print(f"\n({name} took {monotonic() - started_at:.0f} s)", flush=True)
    if arguments.json:
        results = {"machine": machine, "failed": failed, "tables": lab.report.tables}
        arguments.json.write_text(json.dumps(results, indent=1))
    if failed:
        print(f"Failed: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
