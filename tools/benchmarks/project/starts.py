"""A file with each task's serial number and when it started. It serves any kind of worker."""

import os
import struct
from functools import cache
from pathlib import Path
from time import monotonic, sleep

NAME = "starts"
RECORD = struct.Struct("qd")


def note(serial: int) -> None:
    """The body of a task. A site's processes work in its directory."""
    os.write(_file(), RECORD.pack(serial, monotonic()))


def note_and_hang(serial: int) -> None:
    """The body of a task whose first start lasts until it is killed."""
    is_first = serial not in dict(read(Path.cwd()))
    note(serial)
    if is_first:
        sleep(600)


def count(directory: Path) -> int:
    path = directory / NAME
    return path.stat().st_size // RECORD.size if path.exists() else 0


def read(directory: Path) -> list[tuple[int, float]]:
    size = count(directory) * RECORD.size
    return list(RECORD.iter_unpack((directory / NAME).read_bytes()[:size])) if size else []


@cache
def _file() -> int:
    return os.open(NAME, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
