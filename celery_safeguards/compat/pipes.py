"""The pipes on which a prefork pool's processes tell their worker how a task has ended."""

from collections.abc import Generator
from inspect import GEN_SUSPENDED, getgeneratorstate
from weakref import WeakKeyDictionary

from celery_safeguards.compat import patches
from celery_safeguards.utils.protocols import Consumer


def resume_reads_after_reconnects(consumer: Consumer) -> None:
    """Once the pool has started. At a lost connection, Celery drops a read that is half done.

    It would take the rest for a new message, and then never hear from that process, or crash.
    The traceback of a skip or a retry is often long enough to come in two parts.
    """
    handler = getattr(getattr(consumer.pool, "_pool", None), "_result_handler", None)
    if handler is None or not hasattr(handler, "_recv_message"):
        return
    reads: WeakKeyDictionary[object, Generator[None, None, None]] = WeakKeyDictionary()

    def read(stock: patches.Method, /, add_reader: object, fd: int, callback: object) -> object:
        process = handler.fileno_to_outq[fd]
        if process not in reads or getgeneratorstate(reads[process]) != GEN_SUSPENDED:
            reads[process] = stock(add_reader, fd, callback)
        return reads[process]

    patches.wrap(handler, "_recv_message", read)
