"""Benchmarks that are programs of their own, and print their own figures."""

import subprocess
import sys

from tests.support.environment import ROOT
from tools.benchmarks.lab import Lab

SIZES = (100_000, 1_000_000)
MIN_SIZE = 10_000


def sweep(lab: Lab) -> None:
    _run("tools.benchmarks.sweep", "--lengths", *_sizes(lab))


def operations(lab: Lab) -> None:
    _run("tools.benchmarks.operations", "--rounds", lab.rounds(5), "--rows", *_sizes(lab))


def admin(lab: Lab) -> None:
    rows = max(lab.scaled(1_110_000), MIN_SIZE)  # A tenth of them are queued.
    _run("tools.benchmarks.operations", "--rounds", lab.rounds(3), "--rows", rows, "--tables=admin")


def _sizes(lab: Lab) -> list[int]:
    return sorted({max(lab.scaled(size), MIN_SIZE) for size in SIZES})


def _run(module: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], cwd=ROOT, check=True)
