"""Where our time goes: cProfile for producers and relays, and py-spy for a worker's threads."""

import itertools
import pstats
import shutil
import signal
import sysconfig
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tools.benchmarks.environments import OUTPUT
from tools.benchmarks.sites import Site

LINES = 35


class Profiler:
    def __init__(self) -> None:
        self._directory = OUTPUT / "profiles"
        self._directory.mkdir(parents=True, exist_ok=True)
        self._numbers = itertools.count(1)

    @contextmanager
    def watching(self, sites: Sequence[Site]) -> Iterator[None]:
        with ExitStack() as each:
            for site in sites:
                watch = _sample_worker if site.worker else _trace_agent
                each.enter_context(watch(site, self._directory / str(next(self._numbers))))
            yield


@contextmanager
def _trace_agent(site: Site, stem: Path) -> Iterator[None]:
    site.agent.call("start_profile")
    yield
    path = str(stem.with_suffix(".pstats"))
    if site.agent.call("save_profile", path):
        print(f"\nProfile of {site.label}: {path}")
        stats = pstats.Stats(path).strip_dirs()
        stats.sort_stats("cumulative").print_stats(LINES)
        stats.sort_stats("tottime").print_stats(LINES)


@contextmanager
def _sample_worker(site: Site, stem: Path) -> Iterator[None]:
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts"))
    if not program:
        raise SystemExit("To profile a worker, `pip install py-spy`.")
    path = stem.with_suffix(".folded")
    options = ["--format=raw", "--function", "--nonblocking", "--subprocesses", "--rate=250"]
    spy = site.deployment.start_process(
        program, "record", *options, f"--output={path}", f"--pid={site.worker.process.pid}"
    )
    spy.wait_until_ready(lambda: "Sampling" in spy.logs())
    yield
    spy.stop(signal.SIGINT)
    print(f"\nProfile of {site.label}, as shares of the samples in which a thread ran: {path}")
    _print_samples(path)


def _print_samples(path: Path) -> None:
    within: Counter[str] = Counter()
    own: Counter[str] = Counter()
    for line in path.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        frames = stack.split(";")
        own[frames[-1]] += int(count)
        within.update({frame: int(count) for frame in frames if "celery_safeguards/" in frame})
    for title, counts in [("Our functions, with their callees", within), ("Any, alone", own)]:
        print(title)
        for frame, count in counts.most_common(LINES):
            print(f"  {count / own.total():6.1%}  {frame}")
