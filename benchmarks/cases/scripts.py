"""Benchmarks that are programs of their own, and print their own figures."""

import subprocess
import sys

from benchmarks.lab import Lab
from tests.support.environment import ROOT

SIZES = (100_000, 1_000_000)
SMALLEST_SIZE = 10_000


def sweep(lab: Lab) -> None:
    _run("benchmarks.sweep", "--lengths", *_sizes(lab))


def operations(lab: Lab) -> None:
    _run("benchmarks.operations", "--rounds", lab.rounds(5), "--rows", *_sizes(lab))


def _sizes(lab: Lab) -> list[int]:
    return sorted({max(lab.scaled(size), SMALLEST_SIZE) for size in SIZES})


def _run(module: str, *arguments: object) -> None:
    subprocess.run([sys.executable, "-m", module, *map(str, arguments)], cwd=ROOT, check=True)
