"""`ALL_TASKS="warn"`: where each `atomic` block began, and what became of the tasks sent in it."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from traceback import walk_tb

from django.db.transaction import Atomic, get_connection

from celery_safeguards import conf
from celery_safeguards.compat import django as compat
from celery_safeguards.compat import patches
from celery_safeguards.compat.celery import current_worker_task
from celery_safeguards.compat.patches import Method
from celery_safeguards.db import sql, transactions
from celery_safeguards.db.sql import Connection
from celery_safeguards.producer import callbacks, findings, frames, results
from celery_safeguards.producer.findings import Kind
from celery_safeguards.utils.protocols import Result

_ATTRIBUTE = "safeguards_blocks"


@dataclass(slots=True)
class Block:
    atomic: Atomic
    #: That of the task whose body began it.
    request: object
    place: str = frames.UNKNOWN
    #: The sites that have sent a task in it, or in a block inside it.
    sites: set[str] = field(default_factory=set)
    sites_by_task_id: dict[str, str] = field(default_factory=dict)


def install() -> None:
    patches.ENTER_ATOMIC.install(_enter)
    patches.EXIT_ATOMIC.install(_exit)
    patches.ANY_WAIT.install(_wait)


def open_on(connections: Sequence[Connection]) -> list[Block]:
    """Each connection's outermost comes first. A `TestCase`'s own are left out."""
    return [block for each in connections for block in vars(each).get(_ATTRIBUTE, ())]


def current_request() -> object:
    return task.request if (task := current_worker_task()) else None


def _enter(stock: Method, atomic: Atomic, /) -> object:
    block = Block(atomic, current_request())
    with findings.guarded():
        block.place = frames.block_at(sys._getframe())
    entered = stock(atomic)
    if not compat.is_of_test_case(atomic):
        connection = compat.unproxied(get_connection(atomic.using))
        vars(connection).setdefault(_ATTRIBUTE, []).append(block)
    return entered


def _exit(
    stock: Method, atomic: Atomic, /, exc_type: object, *args: object, **kw: object
) -> object:
    connection = compat.unproxied(get_connection(atomic.using))
    if compat.is_of_test_case(atomic) and conf.parse()[0].all_tasks == "warn":
        with findings.guarded():
            callbacks.report_unrun(connection)
    blocks = vars(connection).get(_ATTRIBUTE)
    sites = blocks.pop().sites if blocks and blocks[-1].atomic is atomic else ()
    if not sites:
        return stock(atomic, exc_type, *args, **kw)
    is_undone = bool(exc_type) or connection.needs_rollback or sql.is_aborted(connection)
    try:
        return stock(atomic, exc_type, *args, **kw)
    except Exception as error:  # The COMMIT failed, unless the error is a callback's.
        is_undone = not any(compat.callback_run_by(f) for f, _ in walk_tb(error.__traceback__))
        raise
    finally:
        for site in sites if is_undone else ():
            findings.add(Kind.ROLLED_BACK, site)


def _wait(stock: Method, result: Result, /, *args: object, **options: object) -> object:
    if not getattr(result, "ignored", False):
        for block in open_on(transactions.open_connections()):
            for node in results.nodes(result):
                if site := block.sites_by_task_id.get(getattr(node, "id", "")):
                    findings.add(Kind.WAITED_FOR, site)
    return stock(result, *args, **options)
