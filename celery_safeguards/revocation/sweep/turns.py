"""Long queues are swept one scope at a time, with a rest in between.

Each sweep reads the whole backlog. Unchecked, a run of them takes every worker's time, and the
backlog, and with it each further sweep, only grows.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import Any

#: Queued messages, in all, up to which a sweep is too short to matter.
SHORT_BACKLOG = 5000
#: Seconds. A turn also ends by itself, in case its sweep has died.
LONGEST_TURN = 60
REST_PER_SECOND_SWEPT = 2


class Busy(Exception):
    """Another sweep has the turn."""


@contextmanager
def take_turn(client: Any, key: str) -> Iterator[None]:
    if not client.set(key, "", nx=True, ex=LONGEST_TURN):
        raise Busy("a long queue is being swept for another scope")
    began = monotonic()
    try:
        yield
    finally:
        rest = min((monotonic() - began) * REST_PER_SECOND_SWEPT, LONGEST_TURN)
        with suppress(Exception):
            client.pexpire(key, int(rest * 1000))
