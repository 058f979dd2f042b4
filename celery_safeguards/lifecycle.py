"""The life of a stored message. Every change of a row's state is here.

    a call ───────────── insert, store ─► waiting ─┐
    a far-off call ───── insert, store ─► held ────┼─ claim ─► (leased) ─ delete ─► the broker has
    a worker cannot run it ───── store ─► parked ──┘             │ │                it, or it was
                │                           ▲   release, postpone│ │fail            skipped
                │                           └────────────────────┘ ▼
                └─ nor can it wait ─ store ────────────────────► failed ─ restart ─► waiting

    Deleted unsent: failed rows by `delete_failed`, old ticks of beat by `supersede`, and another
    environment's rows by `delete_foreign`, unless someone takes them over with `adopt`.

`waiting`: committed, and not yet with the broker. `held`: not due for a long time. `parked`: a
worker received it and could not run it. `failed`: given up on, and kept for replay.

A row is owned by lease: `owner` is its holder's token, and `due_at` is when the lease ends. That
needs no lock or open transaction, so it is the same on every database and behind PgBouncer. Each
arrow is one statement, and its condition lets only one process win. Only `delete` has none.

A row is `in_doubt` once a publish of it has had no answer, or its owner has vanished. It is sent
again. But if it cannot be, its task is not ended on that account, since it may have run.

`finalize`, at the end of this page, is the one way to end a task that will not run.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from math import inf

from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import TaskRevokedError
from celery.signals import task_revoked
from django.db import Error
from kombu.exceptions import ContentDisallowed

from celery_safeguards import canvas, signals
from celery_safeguards.contrib import locks
from celery_safeguards.db import rows as table
from celery_safeguards.db import sql, starts
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import IS_READABLE, Row, State
from celery_safeguards.db.sql import Connection
from celery_safeguards.policy import backend_of, find_task, stores_errors
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.protocols import App, Backend, Dispatcher, Request
from celery_safeguards.utils.text import describe, printable
from celery_safeguards.utils.timestamps import span

#: Seconds for which a claimed row is its owner's alone.
LEASE = 15
#: Seconds until the next try at ending a row, while the result backend is away.
END_AGAIN_AFTER = 5

_PROBE_ID = "celery-safeguards-probe"


def insert(connection: Connection, namespace: str, origin: str, rows: Sequence[Row]) -> int:
    """New rows, in the caller's transaction. Returns the instant of writing."""
    return table.write(connection, namespace, origin, rows)


def store(
    connection: Connection,
    namespace: str,
    origin: str,
    rows: Sequence[Row],
    before_commit: Callable[[], None] = lambda: None,
) -> None:
    """New rows, in a transaction of our own. Writing one again changes nothing.

    `before_commit` can raise, so that a write which was blocked does not outlive its writer.
    """
    with sql.transaction(connection):
        table.write(connection, namespace, origin, rows, once=True)
        for header in (row.message.header for row in rows):
            # Only when parking: a producer's copy that got no confirm may be running.
            if header.kept_at and header.once is not None and header.copy is not None:
                starts.hand_over(connection, header.once, header.copy)
        before_commit()


def claim_due(connection: Connection, namespace: str, origin: str, owner: int) -> list[Row]:
    """Lease one batch of the rows that are due, oldest first."""
    is_due = f"{IS_READABLE} AND due_at <= {sql.now(connection)}"
    due = sql.fetch(
        connection,
        f"SELECT id, size FROM {table.table(connection)} WHERE namespace = %s AND origin = %s "
        f"AND {is_due} ORDER BY due_at, id LIMIT {sql.BATCH_ROWS}",
        [namespace, origin],
    )
    return _claim(connection, next(sql.batches(due), []), is_due, owner)


def claim(connection: Connection, ids: Sequence[int], owner: int) -> list[Row]:
    """Lease these rows, due or not, except those that someone else has."""
    is_free = f"{IS_READABLE} AND (owner IS NULL OR due_at <= {sql.now(connection)})"
    return _claim(connection, ids, is_free, owner)


def _claim(connection: Connection, ids: Sequence[int], condition: str, owner: int) -> list[Row]:
    if not ids:
        return []
    name, among = table.table(connection), sql.id_among(connection, ids)
    columns = ", ".join(table.READ_COLUMNS)
    # An owner whose lease ran out may have published. This comes first: MySQL assigns in order.
    doubted = f"in_doubt = (in_doubt OR COALESCE(owner, {owner:d}) <> {owner:d})"
    # Its own rows count too, for a second try after a lost answer.
    take = (
        f"UPDATE {name} SET {doubted}, owner = {owner:d}, due_at = {_after(connection, LEASE)} "
        f"WHERE {among} AND ({condition} OR owner = {owner:d})"
    )
    if connection.vendor == "postgresql":
        won = sql.fetch(connection, f"{take} RETURNING {columns}")
    else:
        sql.execute(connection, take)
        won = sql.fetch(
            connection, f"SELECT {columns} FROM {name} WHERE {_owned(connection, ids, owner)}"
        )
    by_id = {values[0]: values for values in won}
    return [Row.load(by_id[row_id]) for row_id in ids if row_id in by_id]


def renew(connection: Connection, ids: Sequence[int], owner: int) -> set[int]:
    """Extend a lease. Returns the rows that nobody else has taken meanwhile."""
    owned = _owned(connection, ids, owner)
    if _update(connection, f"due_at = {_after(connection, LEASE)}", owned) == len(ids):
        return set(ids)
    statement = f"SELECT id FROM {table.table(connection)} WHERE {owned}"
    return {row_id for (row_id,) in sql.fetch(connection, statement)}


def doubt(connection: Connection, ids: Sequence[int], owner: int) -> None:
    """These were published, and the broker did not answer."""
    _update(connection, "in_doubt = TRUE", _owned(connection, ids, owner))


def release(connection: Connection, ids: Sequence[int], owner: int, delay: float = 0) -> None:
    """End a lease. A failed row is never due, and the others are after `delay` seconds."""
    due_at = f"CASE WHEN state = '{State.FAILED}' THEN NULL ELSE {_after(connection, delay)} END"
    _update(connection, f"owner = NULL, due_at = {due_at}", _owned(connection, ids, owner))


def postpone(
    connection: Connection, ids: Sequence[int], owner: int, reason: str, delay: float
) -> None:
    """End a lease, and count a failed attempt to send."""
    changes = "owner = NULL, attempts = attempts + 1, reason = %s, due_at = "
    _update(connection, changes + _after(connection, delay), _owned(connection, ids, owner), reason)


def fail(connection: Connection, row_id: int, owner: int, reason: str) -> bool:
    """Give up on a row, if it is still ours. The lease goes on until its task is finalized."""
    changes = f"state = '{State.FAILED}', attempts = attempts + 1, reason = %s, due_at = "
    owned = _owned(connection, [row_id], owner)
    return bool(_update(connection, changes + _after(connection, LEASE), owned, reason))


def delete(connection: Connection, ids: Sequence[int]) -> None:
    """The broker has these, or they were skipped. So whoever owns them now must not send them."""
    condition = sql.id_among(connection, ids)
    if connection.vendor == "postgresql":
        # No need to wait for the disk: if a crash undoes this, the task is sent twice, not lost.
        condition += " AND set_config('synchronous_commit', 'off', true) = 'off'"
    sql.execute(connection, f"DELETE FROM {table.table(connection)} WHERE {condition}")


def supersede(connection: Connection, newest: Row, ids: range) -> list[str]:
    """Delete the unsent ticks of a beat entry that has a newer one. Returns their task ids."""
    name = table.table(connection)
    is_unsent = f"state = '{State.WAITING}' AND (owner IS NULL OR due_at <= {sql.now(connection)})"
    older = sql.fetch(
        connection,
        f"SELECT id, task_id FROM {name} WHERE id BETWEEN {ids[0]:d} AND {ids[-1]:d} "
        f"AND id <> {newest.id:d} AND task = %s",
        [printable(newest.message.task)],
    )
    return [
        task_id
        for row_id, task_id in older
        if sql.execute(connection, f"DELETE FROM {name} WHERE id = {row_id:d} AND {is_unsent}")
    ]


def release_parked(
    connection: Connection, namespace: str, origin: str, call: tuple[str, str, str]
) -> int:
    """A worker that can run this (task, queue, call signature) is alive: its rows are due now."""
    now = sql.now(connection)
    condition = (
        f"namespace = %s AND origin = %s AND {IS_READABLE} AND state = '{State.PARKED}' "
        f"AND task = %s AND queue = %s AND shape = %s AND owner IS NULL AND due_at > {now}"
    )
    return _update(connection, f"due_at = {now}", condition, namespace, origin, *call)


def cap_waits(connection: Connection, namespace: str, seconds: float) -> int:
    """The clock has been set back if a waiting row is due later than this. It is due soon."""
    condition = f"namespace = %s AND state = '{State.WAITING}' AND due_at > %s"
    latest = sql.clock(connection) + span(seconds)
    statement = f"SELECT id FROM {table.table(connection)} WHERE {condition} LIMIT {sql.BATCH_ROWS}"
    # Read first: on MySQL, an UPDATE locks every row that it looks at.
    ids = [row_id for (row_id,) in sql.fetch(connection, statement, [namespace, latest])]
    condition += f" AND {sql.id_among(connection, ids)}"
    return len(ids) and _update(
        connection, f"due_at = {_after(connection, LEASE)}", condition, namespace, latest
    )


def restart(connection: Connection, headers: Mapping[int, str], owner: int) -> int:
    """A replay. End a lease: each row is due now, with this header and no failed attempt."""
    cases = " ".join([f"WHEN {row_id:d} THEN %s" for row_id in headers])
    if_parked = f"CASE WHEN state = '{State.PARKED}' THEN"
    changes = (
        f"owner = NULL, attempts = 0, due_at = {sql.now(connection)}, "
        f"marks = CASE id {cases} END, "
        f"reason = {if_parked} reason ELSE '' END, "
        f"state = {if_parked} state ELSE '{State.WAITING}' END"
    )
    return _update(connection, changes, _owned(connection, list(headers), owner), *headers.values())


def delete_failed(connection: Connection, ids: Sequence[int]) -> int:
    """Pruning. It leaves a row that someone has replayed meanwhile, or is replaying."""
    condition = f"{sql.id_among(connection, ids)} AND state = '{State.FAILED}' AND owner IS NULL"
    return sql.execute(connection, f"DELETE FROM {table.table(connection)} WHERE {condition}")


def adopt(connection: Connection, namespace: str, origin: str, ours: str) -> int:
    """Take over the rows of a broker that has been replaced."""
    return _update(
        connection, "origin = %s", "namespace = %s AND origin = %s", ours, namespace, origin
    )


def delete_foreign(connection: Connection, namespace: str, origin: str, until: int) -> int:
    """Another environment's rows, as in a restored dump. Their tasks are not ours to end."""
    statement = f"DELETE FROM {table.table(connection)} WHERE namespace = %s AND origin = %s"
    return sql.execute(connection, f"{statement} AND created_at <= %s", [namespace, origin, until])


def _update(connection: Connection, changes: str, condition: str, *params: object) -> int:
    statement = f"UPDATE {table.table(connection)} SET {changes} WHERE {condition}"
    return sql.execute(connection, statement, params)


def _owned(connection: Connection, ids: Sequence[int], owner: int) -> str:
    return f"{sql.id_among(connection, ids)} AND owner = {owner:d}"


def _after(connection: Connection, seconds: float) -> str:
    return f"{sql.now(connection)} + {span(seconds)}"


@dataclass(frozen=True)
class Skip:
    """A task ends as REVOKED. `cause` and `reason` are those of `signals.skipped`."""

    cause: str
    reason: str


@dataclass(frozen=True)
class Failure:
    """A task ends as FAILURE. It has a `reason` if its row stays for replay."""

    error: Exception
    reason: str | None


#: Another copy of a `once=True` message has started, and the result is that one's.
DUPLICATE = Skip("duplicate", "another copy of it has started")
EXPIRED = Skip("expired", "it expired before it could run")


def finalize_rows(
    app: App,
    database: Database,
    owner: int,
    rows: Sequence[Row],
    ending_of: Callable[[Row], tuple[Request, Skip | Failure]],
    events: Dispatcher | None = None,
) -> int:
    """End the tasks of leased rows, one by one. Returns how many were still ours.

    A row changes only once its task has ended, so that after a crash a relay takes it up again.
    While the result backend is away this raises, and the rows are due again soon.
    """
    lease, count = _Lease(database, owner, {row.id for row in rows}), 0
    try:
        for name in {row.message.task for row in rows}:
            require_backend(app, name)
        for row in rows:
            lease.renew_if_due()
            # Only the owner may go on: ending a task twice would count a chord's member twice.
            if row.id in lease.ids:
                _finalize_row(app, lease, row, *ending_of(row), events)
                lease.ids.discard(row.id)
                count += 1
    finally:
        if lease.ids:
            database.run(release, list(lease.ids), owner, END_AGAIN_AFTER)
    return count


@dataclass
class _Lease:
    database: Database
    owner: int
    #: The rows that are still ours.
    ids: set[int]
    renewed_at: float = -inf

    def renew_if_due(self) -> None:
        if self.ids and (now := time.monotonic()) - self.renewed_at > LEASE / 3:
            self.ids = self.database.run(renew, list(self.ids), self.owner)
            self.renewed_at = now

    def renew_if_possible(self) -> None:
        with suppress(Error):
            self.renew_if_due()


def _finalize_row(
    app: App,
    lease: _Lease,
    row: Row,
    request: Request,
    ending: Skip | Failure,
    events: Dispatcher | None,
) -> None:
    """End one row's task, unless the row is in doubt and another copy may have that to do."""
    database, owner = lease.database, lease.owner
    end_task = partial(finalize, app, request, ending, events, lease.renew_if_possible)
    result = _state_of_result(app, row) if row.in_doubt else None
    is_on_purpose = isinstance(ending, Skip) and ending != EXPIRED
    # FAILURE may be an earlier try's, or our own. That is enough only where a person has looked.
    is_discarded = is_on_purpose and row.state == State.FAILED
    has_ended = result == states.SUCCESS or (result == states.FAILURE and is_discarded)
    if has_ended and isinstance(ending, Skip):
        database.run(delete, [row.id])
        announce(request, Skip(ending.cause, f"{ending.reason}, and its id has a result already"))
    elif result not in (None, states.REVOKED) and not is_on_purpose:
        # It may have run, or be queued. Its result and its workflow are then that copy's.
        since = "has since expired" if ending == EXPIRED else f"now {ending.reason}"
        reason = f"it may have been sent already, and {since}"
        if database.run(fail, row.id, owner, reason):
            database.run(release, [row.id], owner)
            announce(request, Failure(RuntimeError(reason), reason))
    elif isinstance(ending, Skip):
        end_task()
        database.run(delete, [row.id])
    elif database.run(fail, row.id, owner, ending.reason or ""):
        end_task()
        database.run(release, [row.id], owner)


def _state_of_result(app: App, row: Row) -> str:
    backend = backend_of(app, row.message.task)
    try:
        return backend.get_state(row.message.task_id) if _is_stored_by(backend) else "PENDING"
    except ContentDisallowed:  # It has a result that this process may not read, so leave that.
        return "SUCCESS"


def require_backend(app: App, task_name: str) -> None:
    """Raise while the result backend is away, for a caller that would rather not wait for it."""
    if _is_stored_by(backend := backend_of(app, task_name)):
        backend.get_state(_PROBE_ID)


def finalize(
    app: App,
    request: Request,
    ending: Skip | Failure,
    events: Dispatcher | None = None,
    while_waiting: Callable[[], None] = lambda: None,
) -> None:
    """End a task that will not run, so that nothing waits for it.

    In order: its result, its lock, its workflow, its errbacks, the signals and the log, and
    Celery's event, for which `events` may be an open dispatcher. While the result backend is away,
    a step that needs it is repeated until it has worked.
    """
    if ending == DUPLICATE:
        return announce(request, DUPLICATE)
    task, backend = find_task(app, request.task), backend_of(app, request.task)
    error = ending.error if isinstance(ending, Failure) else TaskRevokedError(ending.reason)
    state = states.REVOKED if isinstance(ending, Skip) else states.FAILURE
    until_done = partial(_until_done, backend, request, while_waiting)
    if stores_errors(task, request):
        until_done(
            "store the result", partial(_store_result, backend, _without_workflow(request), ending)
        )
    until_done("release the lock", partial(locks.release, task, request))
    with logging_errors(request, "read the workflow"):
        canvas.end_workflow(app, request, error, state, partial(until_done, "end the workflow"))
    facts: dict[str, object]
    if isinstance(ending, Skip):
        event = "task-revoked"
        facts = {"terminated": False, "signum": None, "expired": ending.cause == "expired"}
        task_revoked.send(sender=task, request=request, **facts)
    else:
        event, facts = "task-failed", {"exception": repr(error)}
        _call_errbacks(app, request, error)
    announce(request, ending)
    # Last, since it waits for a broker that is away. Whether events are on is known only to a
    # worker's main process, so it is always sent.
    if not request.is_eager:
        opened = nullcontext(events) if events else app.events.default_dispatcher(request.hostname)
        with logging_errors(request, "send the event"), opened as dispatcher:
            dispatcher.send(event, uuid=request.id, **facts)
    return None


def announce(request: Request, ending: Skip | Failure) -> None:
    """Send our signal, which also writes the line in the log."""
    about = {"task_id": request.id, "queue": (request.delivery_info or {}).get("routing_key") or ""}
    if isinstance(ending, Skip):
        signals.skipped.emit(request.task, cause=ending.cause, reason=ending.reason, **about)
    elif ending.reason is not None:
        signals.given_up.emit(request.task, reason=ending.reason, **about)


def _store_result(backend: Backend, request: Request, ending: Skip | Failure) -> None:
    if isinstance(ending, Skip):
        backend.mark_as_revoked(request.id, ending.reason, request=request)
    else:
        backend.mark_as_failure(request.id, ending.error, request=request)


def _call_errbacks(app: App, request: Request, error: Exception) -> None:
    # One at a time: on some releases of Celery, an errback that raises cancels the others.
    for errback in request.errbacks if isinstance(request.errbacks, list | tuple) else ():
        with logging_errors(request, "call an errback"):
            caller = _without_workflow(request, errbacks=[errback])
            app.backend.mark_as_failure(request.id, error, request=caller, store_result=False)


def _without_workflow(request: Request, errbacks: object = None) -> Request:
    """The workflow is ours to end: Celery misses groups, links and nested chords."""
    alone: Request = Context(vars(request), chain=None, chord=None, errbacks=errbacks)
    return alone


def _until_done(
    backend: Backend,
    request: Request,
    while_waiting: Callable[[], None],
    action: str,
    step: Callable[[], object],
) -> object:
    """Repeat a step while the backend is away. If it fails though that is up, log it and go on."""
    with logging_errors(request, action):
        while not request.is_eager:
            try:
                return step()
            except Exception as error:
                raise_if_interrupt(error)
                if takes_results(backend):
                    break
            while_waiting()
            time.sleep(1)
        return step()
    return None


def takes_results(backend: Backend) -> bool:
    """By a write, since a full Redis can still be read."""
    if _is_stored_by(backend):
        try:
            backend.store_result(_PROBE_ID, None, states.PENDING)
        except Exception as error:
            raise_if_interrupt(error)
            template = "Cannot end tasks until the result backend is back (%s)."
            log.once(logging.ERROR, "backend", template, describe(error))
            return False
        with suppress(Exception):
            backend.forget(_PROBE_ID)
    return True


def _is_stored_by(backend: Backend) -> bool:
    return backend.persistent and not isinstance(backend, DisabledBackend)


@contextmanager
def logging_errors(request: Request, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_interrupt(error)
        label = log.label(request.task, request.id)
        log.logger.error("Could not %s of task %s: %s", action, label, describe(error))
