"""A watchdog that ends our process groups and removes our directories if we are killed."""

import contextlib
import functools
import os
import shutil
import signal
import subprocess
import sys


def watch(kind: str, name: object) -> None:
    """Have a "group" killed, or a "directory" removed, when this process ends."""
    os.write(_pipe(), f"watch {kind} {name}\n".encode())


def forget(kind: str, name: object) -> None:
    os.write(_pipe(), f"forget {kind} {name}\n".encode())


@functools.cache
def _pipe() -> int:
    read_end, write_end = os.pipe()
    subprocess.run(
        [sys.executable, "-I", "-S", __file__],
        stdin=read_end,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
        check=True,
    )
    os.close(read_end)
    return write_end


def _reap_at_end_of_input() -> None:
    watched: dict[str, set[str]] = {"group": set(), "directory": set()}
    for line in sys.stdin:
        action, kind, name = line.rstrip("\n").split(" ", 2)
        if action == "watch":
            watched[kind].add(name)
        else:
            watched[kind].discard(name)
    for group in watched["group"]:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(int(group), signal.SIGKILL)
    for directory in watched["directory"]:
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__" and os.fork() == 0:
    _reap_at_end_of_input()
