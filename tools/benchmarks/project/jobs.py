"""The work that is timed. Times are on the monotonic clock, which all processes share."""

import cProfile
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib import import_module, invalidate_caches
from pathlib import Path
from time import monotonic, sleep

from django.conf import settings
from django.db import connections, transaction
from django.db.models import F

from tests.project.models import Item
from tools.benchmarks.project import tasks

adapter = import_module(settings.ADAPTER)

_counter = Item.objects.none()
_profile: cProfile.Profile | None = None


def find(name: str) -> Callable[..., object]:
    return globals().get(name) or getattr(adapter, name)


def prepare() -> None:
    """Give this producer a row of its own to update, so that none waits for a lock."""
    global _counter
    _counter = Item.objects.filter(pk=Item.objects.create().pk)


def has_plugin() -> bool:
    return "celery_safeguards" in sys.modules


def load(module: str) -> None:
    invalidate_caches()
    import_module(module)


def start_profile() -> None:
    global _profile
    _profile = cProfile.Profile()


def save_profile(path: str) -> bool:
    """False if nothing was timed in this process."""
    if not _profile or not _profile.getstats():
        return False
    _profile.dump_stats(path)
    return True


def timed(name: str, *arguments: object, **options: object) -> tuple[float, float]:
    """Run another job. Returns when it started and ended."""
    job = find(name)
    started_at = monotonic()
    if _profile:
        _profile.runcall(job, *arguments, **options)
    else:
        job(*arguments, **options)
    return started_at, monotonic()


def send(serials: range, *, kind: str = "task", per_transaction: int, size: int = 0) -> None:
    """Transactions of one UPDATE and some tasks. With 0 `per_transaction`, only the tasks."""
    send_all = _sender(kind, size)
    if not per_transaction:
        send_all(serials)
        return
    for start in range(0, len(serials), per_transaction):
        with transaction.atomic():
            _update()
            send_all(serials[start : start + per_transaction])


def send_nothing(count: int, *, writes: bool) -> None:
    for _ in range(count):
        with transaction.atomic():
            if writes:
                _update()
            else:
                _counter.exists()


def send_paced(
    serials: range, interval: float, kinds: Sequence[str] = ("task",)
) -> list[tuple[float, float, float]]:
    """For each transaction: when it began, when its block ended, and when its COMMIT returned."""
    senders, began, ended, committed = [adapter.SENDERS[kind] for kind in kinds], [], [], []
    first = monotonic()
    for position, serial in enumerate(serials):
        sleep(max(first + position * interval - monotonic(), 0))
        began.append(monotonic())
        with transaction.atomic():
            transaction.on_commit(lambda: committed.append(monotonic()))
            _update()
            senders[position % len(senders)](serial)
            ended.append(monotonic())
    return list(zip(began, ended, committed, strict=True))


def leave_backlog(serials: range) -> None:
    """Send tasks from a child process that dies right after its COMMIT."""
    connections.close_all()
    if (child := os.fork()) == 0:
        try:
            with transaction.atomic():
                transaction.on_commit(lambda: os._exit(0))
                _sender("task", 0)(serials)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        raise RuntimeError("The child process did not commit.")


def send_timed_run(serials: range, kind: str, report: str) -> None:
    tasks.start_clock.delay()
    send(serials, kind=kind, per_transaction=1000)
    tasks.stop_clock.delay(report)


def peak_memory() -> int:
    # Not `ru_maxrss`, which starts at the size of the parent process.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _update() -> None:
    _counter.update(value=F("value") + 1)


def _sender(kind: str, size: int) -> Callable[[range], None]:
    if kind == "group":
        return adapter.send_group
    send_one = adapter.SENDERS[kind]
    # Random, since PostgreSQL would compress a repeated letter to nothing.
    text = [os.urandom(size // 2).hex()] if size else []

    def send_all(serials: range) -> None:
        for serial in serials:
            send_one(serial, *text)

    return send_all
