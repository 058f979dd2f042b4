"""Run Celery's integration tests with and without the plugin, and fail on any difference."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.environment import isolate_this_process
from tests.support.servers import ServerMissing
from tools.upstream.allowed import ALLOWED
from tools.upstream.comparison import MODES, Results, differences, problems
from tools.upstream.run import SCRATCH, fetch_tests, run


def main() -> int:
    options = _parse()
    isolate_this_process()
    began = time.monotonic()
    modes = [mode for mode in MODES if mode in ("stock", *(options.mode or MODES))]
    try:
        source = fetch_tests()
        logs = Path(tempfile.mkdtemp(prefix="logs-", dir=SCRATCH))
        print(f"{source.name} on {options.broker}: {', '.join(modes)}. Logs: {logs}", flush=True)
        stock, *others = run(source, logs, modes, options.broker, options.shards, options.k)
    except (ServerMissing, subprocess.CalledProcessError, KeyboardInterrupt) as error:
        sys.exit(str(error) or "Interrupted.")

    for results in (stock, *others):
        _show(results)
    for results in others:
        for each in differences(stock, results):
            if each in ALLOWED:
                print(f"\nAllowed in {each.mode}: {each.test}\n  {ALLOWED[each]}")
    found = problems(stock, others, ALLOWED)
    print("", *found, sep="\n")
    print(f"{'FAILED' if found else 'PASSED'} in {time.monotonic() - began:.0f} s.")
    return 1 if found else 0


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tools.upstream", description=__doc__)
    add = parser.add_argument
    add("--mode", action="append", choices=MODES, help="run only this mode beside stock")
    add("-k", default="", metavar="EXPRESSION", help="run only the tests that pytest's -k selects")
    add("--broker", choices=["redis", "rabbitmq"], default="redis", help="(default: redis)")
    add("--shards", type=int, default=8, help="pytest processes for each mode (default: 8)")
    options = parser.parse_args()
    if options.shards < 1:
        parser.error("--shards must be at least 1")
    return options


def _show(results: Results) -> None:
    print(f"\n{results.mode}")
    for outcome, count in results.counts().most_common():
        print(f"{count:>7,}  {outcome}")
    received, scoped, deferred = (
        sum(getattr(evidence, name) for evidence in results.evidence)
        for name in ("received", "scoped", "deferred")
    )
    print(f"{received:>7,}  messages: {scoped:,} had a scope, {deferred:,} waited for a commit")


if __name__ == "__main__":
    sys.exit(main())
