"""`python -m tools.benchmarks.sweep`: the time per message, and the longest Redis command."""

import argparse
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from typing import Any

import django
from celery import Celery
from django.conf import settings
from django.core.management import call_command

from tests.support.servers import Redis

QUEUE = "celery"
CHUNK = 1000
REVOKED, LIVE = 1, 2
TEMPLATE_ID = b"t" * 36

#: Whether the message at this fraction of the queue, with this number, is revoked.
LAYOUTS: dict[str, Callable[[float, int], bool]] = {
    "none": lambda place, number: False,
    "contiguous": lambda place, number: 0.45 <= place < 0.55,
    "interleaved": lambda place, number: number % 10 == 0,
    "all": lambda place, number: True,
}
COLUMNS = (
    "messages",
    "layout",
    "swept",
    "seconds",
    "CPU seconds",
    "µs per queued",
    "µs per ended",
    "median step ms",
    "longest ms",
)


class Bench:
    def __init__(self, server: Redis, directory: Path) -> None:
        database = {"ENGINE": "django.db.backends.sqlite3", "NAME": directory / "db.sqlite3"}
        settings.configure(DATABASES={"default": database}, INSTALLED_APPS=["celery_safeguards"])
        self.app = Celery("sweep", broker=server.url, backend=server.url)
        django.setup()
        call_command("migrate", verbosity=0)
        logging.basicConfig(filename=os.devnull)
        self.redis = server.client()
        self.redis.config_set("slowlog-log-slower-than", 300)
        self.redis.config_set("slowlog-max-len", 100_000)
        self.templates = self._templates()

    def _templates(self) -> dict[int, bytes]:
        from celery_safeguards import safe_task

        @safe_task(scope="campaign:{campaign}", name="send")
        def send(campaign: int, recipient: int) -> None:
            pass

        for campaign in (REVOKED, LIVE):
            send.apply_async((campaign, 7), task_id=TEMPLATE_ID.decode())
        return {campaign: self.redis.rpop(QUEUE) for campaign in (REVOKED, LIVE)}

    def _entry(self, number: int, is_revoked: bool) -> bytes:
        template = self.templates[REVOKED if is_revoked else LIVE]
        return template.replace(TEMPLATE_ID, b"%036d" % number)

    def measure(self, length: int, layout: str) -> list[Any]:
        from celery_safeguards import now, signals
        from celery_safeguards.tasks import revoke_scope

        revoked = [LAYOUTS[layout](number / length, number) for number in range(length)]
        self.redis.flushall()
        for first in range(0, length, CHUNK):
            numbers = range(first, min(first + CHUNK, length))
            self.redis.lpush(QUEUE, *(self._entry(number, revoked[number]) for number in numbers))
        endings_began: list[float] = []

        def note_first_ending(**_: Any) -> None:
            endings_began.append(perf_counter())
            signals.skipped.disconnect(note_first_ending)

        signals.skipped.connect(note_first_ending)
        self.redis.slowlog_reset()
        began, cpu = perf_counter(), process_time()
        swept = revoke_scope(f"campaign:{REVOKED}", created_before=now())
        ended, cpu = perf_counter(), process_time() - cpu
        signals.skipped.disconnect(note_first_ending)
        durations = [command["duration"] for command in self.redis.slowlog_get(-1)]
        self._verify(revoked, swept)
        copied = min([*endings_began, ended])
        return [
            f"{length:,}",
            layout,
            f"{swept:,}",
            f"{ended - began:.1f}",
            f"{cpu:.1f}",
            f"{(copied - began) / length * 1e6:.1f}",
            f"{(ended - copied) / swept * 1e6:.0f}" if swept else "",
            *(f"{of(durations) / 1000:.1f}" if durations else "< 0.3" for of in (median, max)),
        ]

    def _verify(self, revoked: list[bool], swept: int) -> None:
        live = [number for number, is_revoked in enumerate(revoked) if not is_revoked]
        for first in range(0, len(live), CHUNK):
            expected = [self._entry(number, False) for number in live[first : first + CHUNK]]
            if self.redis.rpop(QUEUE, CHUNK) != expected:
                raise SystemExit("The live messages are not as they were.")
        results = len(self.redis.keys("celery-task-meta-*"))
        if self.redis.exists(QUEUE) or not swept == results == sum(revoked):
            raise SystemExit(f"Of {sum(revoked)} revoked, {swept} were swept and {results} ended.")


def show(cells: Any) -> None:
    print(" ".join(f"{cell:>14}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--layouts", choices=LAYOUTS, nargs="+", default=list(LAYOUTS)[:3])
    options = parser.parse_args()
    with Redis() as server, tempfile.TemporaryDirectory() as directory:
        bench = Bench(server, Path(directory))
        version = bench.redis.info("server")["redis_version"]
        print(f"Redis {version}, messages of {len(bench.templates[LIVE]):,} bytes")
        show(COLUMNS)
        for length in options.lengths:
            for layout in options.layouts:
                show(bench.measure(length, layout))


if __name__ == "__main__":
    main()
