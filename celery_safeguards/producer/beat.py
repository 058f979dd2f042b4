"""Beat's ticks: none waits for a commit, and in an outage only an entry's newest is kept."""

from collections.abc import Sequence
from contextvars import ContextVar
from hashlib import blake2b
from time import time_ns
from typing import Protocol

from celery_safeguards import conf, lifecycle, signals
from celery_safeguards.compat import patches
from celery_safeguards.compat.patches import Method
from celery_safeguards.db.rows import Row
from celery_safeguards.db.sql import Connection
from celery_safeguards.producer import plans
from celery_safeguards.relay import publisher
from celery_safeguards.utils.calls import setting
from celery_safeguards.utils.protocols import App

#: The rows of one entry's ticks have ids that differ only in these last bits.
TICK_BITS = 32


class _Entry(Protocol):
    name: str
    task: str


class _Service(Protocol):
    scheduler: object


_ticking: ContextVar[_Entry | None] = ContextVar("ticking", default=None)
_last_tick: ContextVar[int | None] = ContextVar("last_tick", default=None)


def on_start(sender: _Service, **_: object) -> None:
    plans.is_immediate.set(True)  # With AUTOCOMMIT off, beat is in a transaction for ever.
    patches.wrap_scheduler(sender.scheduler, _tick)


def _tick(stock: Method, /, entry: _Entry, *args: object, **options: object) -> object:
    with setting(_ticking, entry):
        return stock(entry, *args, **options)


def id_of_tick(app: App, rows: Sequence[Row]) -> int | None:
    """The id for the row of the tick that beat is sending, if this is that."""
    entry = _ticking.get()
    if entry is None or [row.message.task for row in rows] != [entry.task]:
        return None
    _ticking.set(None)  # The task's class may send more.
    name = ascii((conf.namespace(app), publisher.for_callers(app).address, entry.name))
    digest = int.from_bytes(blake2b(name.encode(), digest_size=4).digest(), "big")
    # By the clock: random bits would soon repeat among the rows that a frequent entry leaves.
    tick = (digest >> 2 << TICK_BITS) + time_ns() // 1_000_000 % (1 << TICK_BITS)
    _last_tick.set(tick)
    return tick


def is_tick(row: Row) -> bool:
    return row.id == _last_tick.get()


def drop_older_ticks(connection: Connection, newest: Row) -> None:
    first = newest.id >> TICK_BITS << TICK_BITS
    for task_id in lifecycle.supersede(connection, newest, range(first, first + 2**TICK_BITS)):
        signals.skipped.emit(
            newest.message.task,
            task_id=task_id,
            queue=newest.message.queue,
            cause="superseded",
            reason="the broker was away until beat's next tick of the same entry",
        )
