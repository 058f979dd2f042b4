"""The life of a task's row. Every change of a row's state is here.

     held ──► waiting ──► queued ──► running ──► succeeded
                 ▲  sent    │  claim    │  end   errored   the body raised, with no retry left
                 ├─ parked ◄┤ keep      │        revoked   skipped on purpose
                 ├─ paused ◄┤ keep      │        failed    given up on, or lost: needs a person
                 ├──────────┘ resend    │
                 └──────────────────────┘ unclaim

`waiting`: committed, and not yet with the broker. `held`: not due for a long time. `parked`: a
worker received it and could not run it. `paused`: a worker received it while its scope was paused.
A try that has a next one ends as `passed`, which users do not see. `replay` takes a row that still
has its message back to `waiting`.

That is a tracked task. Any other row is deleted where this one becomes `queued` or `revoked`.

Each arrow is one statement, and its condition lets only one process win.

- A *lease* is the right to send a row, or to end it: `owner` is its holder, and `due_at` its end.
  That needs no lock or open transaction, so it is the same on every database and behind PgBouncer.
- A *claim* is the right to start the task. The first delivery of a message to ask gets it, even
  from a leased row, and any other is a copy. Whoever ends a task takes the claim first.

A row is `in_doubt` if its task may have run unrecorded. Its result and workflow are left alone.

`finalize`, at the end of this page, is the one way to end a task that will not run.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from celery import states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError, WorkerLostError
from celery.signals import task_revoked
from django.db import Error, OperationalError

from celery_safeguards import backends, canvas, conf, signals
from celery_safeguards.claim import Claim, Ending, queue_of
from celery_safeguards.contrib import locks
from celery_safeguards.db import pauses, revocations, scope_index, sql, starts
from celery_safeguards.db import rows as table
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import IS_READABLE, IS_SENDABLE, Holder, Row, State
from celery_safeguards.db.sql import Connection
from celery_safeguards.message import Message
from celery_safeguards.policy import backend_of, stores_errors, task_sent_as
from celery_safeguards.utils import log
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.protocols import App, Backend, Dispatcher, Request
from celery_safeguards.utils.text import describe, printable
from celery_safeguards.utils.timestamps import END_OF_TIME, span

#: Seconds for which a leased row is its owner's alone.
LEASE = 15
#: Seconds until the next try at ending a row, while the result backend is away.
END_AGAIN_AFTER = 5
MAX_CLAIM_TRIES = 20
WAS_FOLLOWED = "its worker died after it had sent its next try"

# For rows that are named by id. The index of states would lead through a whole backlog.
_HAS_ENDED = sql.without_index(f"state IN {State.ENDED}")
_HAS_FAILED = sql.without_index(f"state = '{State.FAILED}'")
_IS_AT_REST = f"state IN {(State.FAILED, *State.ENDED)}"
_IS_RUNNING = sql.without_index(f"state = '{State.RUNNING}'")
_IS_QUEUED = sql.without_index(f"state = '{State.QUEUED}' AND claim IS NULL AND owner IS NULL")
_IS_PAUSED = sql.without_index(f"state = '{State.PAUSED}'")
_NOBODYS = f"owner = NULL, due_at = NULL, worker = {Holder.NOBODY}"


# On the way to the broker.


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
        before_commit()


def record_sent(connection: Connection, namespace: str, origin: str, rows: Sequence[Row]) -> None:
    """New rows whose messages the broker has, so they need not wait for the disk."""
    table.write(connection, namespace, origin, rows, once=True, may_skip_disk=True)


def lease_due(
    connection: Connection, namespace: str, origins: Sequence[str], owner: int
) -> list[Row]:
    """Lease one batch of the rows that are due, oldest first, whichever process wrote them."""
    is_due = f"{IS_SENDABLE} AND due_at <= {sql.now(connection)}"
    statement = (
        f"SELECT due_at, id, size FROM {table.table(connection)} WHERE namespace = %s "
        f"AND origin = %s AND {is_due} ORDER BY due_at, id LIMIT {sql.BATCH_ROWS}"
    )
    found = [row for each in origins for row in sql.fetch(connection, statement, [namespace, each])]
    due = [(row_id, size) for _, row_id, size in sorted(found)]
    # A claim on a row that is due is that of a process that died before it had ended it.
    return _lease(connection, next(sql.batches(due), []), is_due, owner, ", claim = NULL")


def lease(connection: Connection, ids: Sequence[int], owner: int) -> list[Row]:
    """Lease these rows, due or not, except those that someone else has, or is running."""
    is_free = f"(owner IS NULL OR due_at <= {sql.now(connection)}) AND NOT {_IS_RUNNING}"
    return _lease(connection, ids, f"{IS_READABLE} AND {is_free}", owner)


def _lease(
    connection: Connection, ids: Sequence[int], condition: str, owner: int, more: str = ""
) -> list[Row]:
    if not ids:
        return []
    name, among = table.table(connection), sql.id_among(connection, ids)
    columns = ", ".join(table.READ_COLUMNS)
    # An owner whose lease ran out may have published. This comes first: MySQL assigns in order.
    doubted = f"in_doubt = (in_doubt OR COALESCE(owner, {owner:d}) <> {owner:d})"
    # Its own rows count too, for a second try after a lost answer.
    take = (
        f"UPDATE {name} SET {doubted}, owner = {owner:d}, due_at = {_after(connection, LEASE)}"
        f"{more} WHERE {among} AND ({condition} OR owner = {owner:d})"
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


def renew(connection: Connection, ids: Sequence[int], owner: int, to_end: bool = False) -> set[int]:
    """Extend a lease. Returns the rows that nobody else has taken meanwhile.

    With `to_end` it takes their claims too, so that no worker starts them.
    """
    owned, changes = _owned(connection, ids, owner), f"due_at = {_after(connection, LEASE)}"
    if _update(connection, changes + f", claim = {owner:d}" * to_end, owned) == len(ids):
        return set(ids)
    return set(_ids(connection, owned))


def sent(connection: Connection, owners: Mapping[int, int], age: float = 0) -> None:
    """The broker has had these rows, each given with its owner, for `age` seconds."""
    changes = (
        f"state = '{State.QUEUED}', {_NOBODYS}, attempts = 0, reason = '', in_doubt = FALSE, "
        f"aged_from = {_after(connection, -age)}"
    )
    owned = sql.id_among(connection, set(owners.values()), "owner")
    # If a crash undoes this, a relay sends a copy.
    unsynced = sql.without_waiting_for_disk(connection)
    _update(connection, changes, f"{sql.id_among(connection, owners)} AND {owned} AND {unsynced}")


def doubt(connection: Connection, ids: Sequence[int], owner: int) -> None:
    """These were published, and the broker did not answer."""
    _update(connection, "in_doubt = TRUE", _owned(connection, ids, owner))


def release(connection: Connection, ids: Sequence[int], owner: int, delay: float = 0) -> None:
    """End a lease. A row that is still to be sent is due in `delay` seconds.

    So is a queued one whose claim was taken, since its message may have been dropped meanwhile.
    """
    was_taken = f"state = '{State.QUEUED}' AND claim IS NOT NULL"
    is_due = f"({was_taken}) OR NOT ({_IS_AT_REST} OR state IN {(State.QUEUED, State.PAUSED)})"
    # In this order, since MySQL assigns one by one.
    changes = (
        f"owner = NULL, due_at = CASE WHEN {is_due} THEN {_after(connection, delay)} END, "
        f"in_doubt = (in_doubt OR ({was_taken})), "
        f"state = CASE WHEN {was_taken} THEN '{State.WAITING}' ELSE state END, "
        f"claim = CASE WHEN {_HAS_ENDED} OR ({_IS_AT_REST} AND NOT in_doubt) THEN claim END"
    )
    _update(connection, changes, _owned(connection, ids, owner))


def postpone(
    connection: Connection, ids: Sequence[int], owner: int, reason: str, delay: float
) -> None:
    """End a lease, and count a failed attempt to send."""
    changes = "owner = NULL, attempts = attempts + 1, reason = %s, due_at = "
    _update(connection, changes + _after(connection, delay), _owned(connection, ids, owner), reason)


def fail(connection: Connection, row_id: int, owner: int, reason: str) -> bool:
    """Give up on a row, if it is still ours. The lease goes on until its task is finalized."""
    changes = (
        f"state = '{State.FAILED}', attempts = attempts + 1, reason = %s, "
        f"ended_at = {sql.now(connection)}, due_at = {_after(connection, LEASE)}"
    )
    return bool(_update(connection, changes, _owned(connection, [row_id], owner), reason))


def delete(connection: Connection, rows: Sequence[Row]) -> None:
    """Untracked rows that were sent or skipped. Whoever owns them now must not send them."""
    # If a crash undoes this, the task is sent twice, not lost.
    unsynced = sql.without_waiting_for_disk(connection)
    are_indexed = any(row.message.header.scopes for row in rows)
    _delete(connection, [row.id for row in rows], unsynced, are_indexed)


def delete_unclaimed(connection: Connection, row_id: int, owner: int) -> None:
    """A tracked row whose message another row now has. A worker that receives it writes it anew."""
    _delete(connection, [row_id], f"owner = {owner:d} AND claim IS NULL")


def supersede(connection: Connection, newest: Row, ids: range) -> list[str]:
    """Delete the unsent ticks of a beat entry that has a newer one. Returns their task ids."""
    is_unsent = f"state = '{State.WAITING}' AND (owner IS NULL OR due_at <= {sql.now(connection)})"
    older = sql.fetch(
        connection,
        f"SELECT id, task_id FROM {table.table(connection)} "
        f"WHERE id BETWEEN {ids[0]:d} AND {ids[-1]:d} "
        f"AND id <> {newest.id:d} AND state = '{State.WAITING}' AND task = %s",
        [printable(newest.message.task)],
    )
    return [task_id for row_id, task_id in older if _delete(connection, [row_id], is_unsent)]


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


def leave_parked(connection: Connection, rows: Sequence[Row], owner: int) -> None:
    """End a lease without sending. Each row gets its header, and is due after its `delay`."""
    headers = " ".join([f"WHEN {row.id:d} THEN %s" for row in rows])
    delays = " ".join([f"WHEN {row.id:d} THEN {span(row.delay or 0):d}" for row in rows])
    changes = (
        f"owner = NULL, marks = CASE id {headers} END, "
        f"due_at = {sql.now(connection)} + CASE id {delays} END"
    )
    owned = _owned(connection, [row.id for row in rows], owner)
    _update(connection, changes, owned, *(row.message.header.dump() for row in rows))


def cap_waits(connection: Connection, namespace: str, seconds: float) -> int:
    """The clock has been set back if a waiting row is due later than this. It is due soon."""
    condition = f"namespace = %s AND state = '{State.WAITING}' AND due_at > %s"
    latest = sql.clock(connection) + span(seconds)
    # Read first: on MySQL, an UPDATE locks every row that it looks at.
    ids = _ids(connection, f"{condition} LIMIT {sql.BATCH_ROWS}", namespace, latest)
    condition += f" AND {sql.id_among(connection, ids)}"
    return len(ids) and _update(
        connection, f"due_at = {_after(connection, LEASE)}", condition, namespace, latest
    )


def hasten(connection: Connection, namespace: str, origin: str, queue: str) -> None:
    """Make the first of a queue's held rows due now."""
    is_held = f"state = '{State.HELD}' AND owner IS NULL AND {IS_READABLE}"
    first = f"{is_held} AND namespace = %s AND origin = %s AND queue = %s ORDER BY due_at LIMIT 1"
    for row_id in _ids(connection, first, namespace, origin, queue):
        _update(connection, f"due_at = {sql.now(connection)}", f"id = {row_id:d} AND {is_held}")


# In a worker.


def claim(connection: Connection, namespace: str, origin: Callable[[], str], asked: Claim) -> bool:
    """Start a task. False if this delivery is a copy. Asking again gives the same answer."""
    header, now = asked.message.header, sql.now(connection)
    changes = (
        # First, since MySQL assigns in order. The note that it is queued may still be on its way.
        f"queued_at = COALESCE(CASE WHEN state = '{State.QUEUED}' THEN aged_from END, {now}), "
        f"state = '{State.RUNNING}', worker = %s, hostname = %s, if_lost = %s, owner = NULL, "
        f"due_at = NULL, reason = '', started_at = {now}, aged_from = {now}"
    )
    params = [asked.worker, printable(asked.hostname), asked.if_lost]
    is_main = connection.alias == conf.settings().database
    return _take(
        connection,
        namespace,
        origin,
        asked,
        (changes, params),
        # If a crash undoes this, the rules for a database that has restarted apply.
        may_skip_disk=header.once is None,
        scopes=(header.scopes or ()) if is_main else (),
    )


def keep(connection: Connection, namespace: str, origin: str, asked: Claim, row: Row) -> bool:
    """A worker puts a message that it has received in its row, as parked, held, paused or failed.

    False if this delivery is a copy of a task that has started.
    """
    due_at = "NULL" if row.delay is None else _after(connection, row.delay)
    changes = (
        f"state = %s, worker = {Holder.NOBODY}, owner = NULL, due_at = {due_at}, "
        "attempts = 0, reason = %s, shape = %s, size = %s, envelope = %s, body = %s, "
    )
    if row.state == State.PAUSED:  # It keeps its place in the order of the calls.
        stamp = f"{row.message.header.stamp or END_OF_TIME:d}"
        changes += (
            f"aged_from = CASE WHEN {stamp} < created_at THEN {stamp} ELSE created_at END, "
            f"paused_at = {sql.now(connection)}, started_at = NULL"
        )
    else:
        changes += "aged_from = NULL"
    if row.state == State.FAILED:
        changes += f", ended_at = {sql.now(connection)}"
    message = row.message
    params = [row.state, row.reason, table.shape_of(message), row.size, row.envelope]
    if not _take(
        connection, namespace, lambda: origin, asked, (changes, [*params, message.body_bytes()])
    ):
        return False
    # Only now is it known which row it is, and its header has to name that.
    header = replace(message.header, token=asked.row_id, resent=None)
    changes = "marks = %s" + ", claim = NULL" * (row.state != State.FAILED)
    if asked.is_revoked and row.state != State.FAILED:  # A relay ends it.
        changes += f", state = '{State.WAITING}', due_at = {sql.now(connection)}"
    _update(connection, changes, "id = %s AND claim = %s", header.dump(), asked.row_id, asked.id)
    if row.state == State.PAUSED and asked.row_id is not None:
        # Its producer may have indexed it under another namespace.
        scope_index.add(connection, namespace, {asked.row_id: header.scopes or ()})
    return True


def add_scopes(connection: Connection, namespace: str, asked: Claim, scopes: list[str]) -> None:
    """The release of the worker that has claimed it gives it more than it was sent with."""
    header = replace(asked.message.header, scopes=scopes, token=asked.row_id, resent=None)
    condition = "id = %s AND claim = %s"
    if _update(connection, "marks = %s", condition, header.dump(), asked.row_id, asked.id):
        scope_index.add(connection, namespace, {asked.row_id or 0: scopes})


def paused_row(row_id: int, message: Message, scope: str) -> Row:
    """For `keep` or `store`. From now on it is tracked, under `row_id` if it was not."""
    header = replace(message.header)
    if header.token is None:  # Its arguments were not to be kept.
        header.token, header.hidden = row_id, True
    header.renew_patience()
    reason, message = pauses.reason(scope), replace(message, header=header)
    return Row(row_id, State.PAUSED, message, message.envelope(), None, age=0, reason=reason)


def _take(
    connection: Connection,
    namespace: str,
    origin: Callable[[], str],
    asked: Claim,
    change: tuple[str, Sequence[object]],
    *,
    may_skip_disk: bool = False,
    scopes: Sequence[str] = (),
) -> bool:
    """Give a delivery the claim on its row, and change the row. One that has no row gets one.

    The row is the token's, unless that is another queue's or another task's. An exchange may
    deliver a message to several queues, and a stock worker may pass our header on.
    """
    message, name = asked.message, table.table(connection)
    names = (printable(str(message.task_id)), printable(message.queue))
    is_free = "claim IS NULL"
    if asked.was_rejected:
        is_free += f" OR state = '{State.ERRORED}'"
    own = []
    if asked.row_id is not None:  # It has won already. A second try may come after the task's end.
        is_free += f" OR (claim = %s AND {_IS_RUNNING})"
        own.append(asked.id)
    if message.header.copy is not None:  # A worker with no bootstep has claimed this very copy.
        is_free += " OR claim = %s"
        own.append(message.header.copy)
    update = (
        f"UPDATE {name} SET {change[0]}, claim = %s, namespace = %s, queue = %s, pinned = TRUE, "
        f"copies = 0, in_doubt = FALSE WHERE id = %s AND ({is_free}) "
        "AND task_id = %s AND (queue = %s OR NOT pinned) AND is_revoked = %s"
    )
    if may_skip_disk:
        update += f" AND {sql.without_waiting_for_disk(connection)}"

    def take(row_id: int) -> bool:
        params = [*change[1], asked.id, namespace, names[1], row_id, *own, *names, asked.is_revoked]
        if not scopes or connection.vendor != "postgresql":
            return bool(sql.execute(connection, update, params))
        is_revoked, keys = revocations.any_revoked(connection, namespace, scopes)
        is_paused, more = pauses.any_recorded(connection, namespace, scopes)
        statement, asked_at = f"{update} RETURNING {is_revoked} OR {is_paused}", time.monotonic()
        taken = sql.fetch(connection, statement, [*params, *keys, *more])
        if taken and not taken[0][0]:
            asked.unrevoked_at = asked_at
        return bool(taken)

    row_id = message.header.token
    assert row_id is not None
    select = f"SELECT claim, state, task_id, queue, pinned, is_revoked FROM {name} WHERE id = %s"
    for _ in range(MAX_CLAIM_TRIES):
        if take(row_id):
            break
        if not (found := sql.fetch(connection, select, [row_id])):
            new = Row.of_sent(replace(message, header=replace(message.header, token=row_id)))
            new.is_revoked = asked.is_revoked  # As another queue's row is.
            table.write(
                connection, namespace, origin(), [new], once=True, may_skip_disk=may_skip_disk
            )
            continue
        [(holder, state, task_id, queue, is_pinned, is_revoked)] = found
        was_expected, asked.is_revoked = asked.is_revoked == is_revoked, bool(is_revoked)
        if task_id != names[0] or (is_pinned and queue != names[1]):
            row_id = table.derived_id(row_id, *names)
            asked.is_revoked &= task_id == names[0]
        elif not was_expected:
            continue
        elif holder == asked.id:
            break
        elif holder is not None and (
            state != State.RUNNING or _count_copy(connection, {row_id: holder}, message)
        ):
            return False
    else:
        raise OperationalError("the row of a task kept changing")
    asked.row_id = row_id
    if message.header.follows:
        _withdraw_failure(connection, message.header.follows, names[0])
    return True


def _withdraw_failure(connection: Connection, row_id: int, task_id: str) -> None:
    """Its next try has arrived, which its worker did not live to record."""
    claim = table.random_id()
    condition = f"id = %s AND task_id = %s AND {_HAS_FAILED} AND owner IS NULL"
    if _update(connection, "claim = %s", condition, claim, row_id, task_id):
        end(connection, {row_id: claim}, State.PASSED, WAS_FOLLOWED, is_hidden=True)


def _count_copy(connection: Connection, claims: Mapping[int, int], copy: Message) -> bool:
    """Only while the claim stands, or whoever gives that back would miss this copy."""
    changes, params = "copies = copies + 1", []
    if len(copy.body) > table.MAX_RECORDED_BODY:  # The row may lack it, and so will the broker.
        changes += f", body = %s, size = {len(copy.body):d}"
        params.append(copy.body_bytes())
    condition = f"{_claimed(connection, claims)} AND {_IS_RUNNING}"
    return bool(_update(connection, changes, condition, *params))


def hold(connection: Connection, ids: Collection[int], worker: int) -> None:
    """A worker has received these, and has not started them yet."""
    changes = (
        f"state = '{State.QUEUED}', owner = NULL, due_at = NULL, worker = {worker:d}, "
        f"aged_from = COALESCE(aged_from, {sql.now(connection)})"
    )
    # This may come late. If a worker has had the row since, it may be waiting for a new message.
    is_sent = sql.without_index(
        f"state = '{State.QUEUED}' OR (state = '{State.WAITING}' AND NOT pinned)"
    )
    condition = f"{sql.id_among(connection, ids)} AND {is_sent} AND claim IS NULL AND format > 1"
    _update(connection, changes, condition)


def let_go(connection: Connection, ids: Collection[int], worker: int, holder: int) -> None:
    """A worker, or a `Holder`, no longer has these queued rows."""
    condition = f"{sql.id_among(connection, ids)} AND {_IS_QUEUED} AND worker = {worker:d}"
    _update(connection, f"worker = {holder:d}", condition)


def end(
    connection: Connection,
    claims: Mapping[int, int],
    state: str,
    reason: str,
    is_hidden: bool,
    *,
    error: str = "",
    may_skip_disk: bool = False,
) -> int:
    """End rows, each given with its claim. One keeps its message if anyone may want a replay."""
    now = sql.now(connection)
    changes = (
        f"state = %s, reason = %s, error = %s, {_NOBODYS}, in_doubt = FALSE, ended_at = {now}, "
        f"aged_from = {now} + CASE WHEN once THEN {starts.extra_stay():d} ELSE 0 END"
    )
    params: list[object] = [state, reason, error]
    if state in (State.SUCCEEDED, State.PASSED) or is_hidden:
        changes += ", size = 0, envelope = '', body = %s"
        params.append(b"")
    condition = f"{_claimed(connection, claims)} AND NOT {_HAS_ENDED}"
    if may_skip_disk:
        condition += f" AND {sql.without_waiting_for_disk(connection)}"
    return _update(connection, changes, condition, *params)


def unclaim(
    connection: Connection, claims: Mapping[int, int], holder: int, is_restart: bool = False
) -> int:
    """Let running tasks start again, unless that would be one restart too many.

    The broker should bring each back. If a copy was dropped meanwhile, that was it: a relay must.
    """
    now, was_dropped = sql.now(connection), "CASE WHEN copies > 0 THEN"
    changes = (
        f"state = {was_dropped} '{State.WAITING}' ELSE '{State.QUEUED}' END, "
        f"due_at = {was_dropped} {now} END, "
        f"worker = {was_dropped} {Holder.NOBODY} ELSE {holder:d} END, "
        f"claim = NULL, owner = NULL, reason = '', aged_from = {now}, ended_at = {now}, "
        f"restarts = restarts + {is_restart:d}"
    )
    is_allowed = f"restarts < {conf.settings().max_restarts:d}" if is_restart else "TRUE"
    condition = f"{_claimed(connection, claims)} AND {_IS_RUNNING} AND {is_allowed}"
    return _update(connection, changes, condition)


def report(
    connection: Connection,
    claims: Mapping[int, int],
    ending: Ending,
    is_hidden: bool,
    *,
    may_skip_disk: bool = False,
) -> bool:
    """Take whichever arrow these deliveries have ended with. False if some had no claim."""
    state, reason, is_restart, if_lost, error = ending
    if state == State.PASSED:  # Its id may have been revoked while it ran. That covers its retry.
        revoked = f"{_claimed(connection, claims)} AND is_revoked"
        statement = f"SELECT namespace, task_id FROM {table.table(connection)} WHERE {revoked}"
        for namespace, task_id in sql.fetch(connection, statement):
            revoke_ids(connection, namespace, [task_id])
    if state in State.ENDED:
        count = end(
            connection, claims, state, reason, is_hidden, error=error, may_skip_disk=may_skip_disk
        )
    else:
        count = (
            unclaim(connection, claims, Holder.NOBODY, is_restart) if state == State.QUEUED else 0
        )
        if count < len(claims) and (is_restart or state == State.RUNNING):
            count += abandon(connection, claims, reason, is_restart=is_restart, if_lost=if_lost)
    return count == len(claims)


# Pauses, and Celery's own `revoke`.


def change_pause(connection: Connection, ids: Sequence[int], holder: int) -> None:
    """Note which scope these paused rows wait for: see `revocation.resuming`."""
    among = sql.id_among(connection, ids)
    _update(connection, f"worker = {holder:d}", f"{among} AND {_IS_PAUSED}")


def resume(connection: Connection, ids: Sequence[int]) -> None:
    """A relay sends them in this order."""
    changes = f"{_due_in_order(connection, ids)}, reason = ''"
    condition = f"{sql.id_among(connection, ids)} AND {_IS_PAUSED} AND owner IS NULL"
    _update(connection, changes, condition)


def revoke_ids(connection: Connection, namespace: str, task_ids: Sequence[str]) -> None:
    """Whoever next has one of these tasks skips it: a relay, at once, if it is in the table."""
    named = f"task_id IN ({sql.placeholders(len(task_ids))})"
    is_pending = sql.without_index(f"state IN {State.PENDING} AND namespace = %s")
    if not (ids := _ids(connection, f"{named} AND {is_pending}", *task_ids, namespace)):
        return
    is_here = (
        f"state IN {(State.WAITING, State.HELD, State.PARKED, State.PAUSED)} AND owner IS NULL"
    )
    changes = (
        "is_revoked = TRUE, "
        f"due_at = CASE WHEN {is_here} THEN {sql.now(connection)} ELSE due_at END, "
        f"worker = CASE WHEN {is_here} THEN {Holder.NOBODY} ELSE worker END, "
        f"state = CASE WHEN {is_here} THEN '{State.WAITING}' ELSE state END"
    )
    _update(connection, changes, f"{sql.id_among(connection, ids)} AND {IS_READABLE}")


# After a fault.


def abandon(
    connection: Connection,
    claims: Mapping[int, int],
    reason: str,
    *,
    is_restart: bool = False,
    in_doubt: bool = False,
    if_lost: str | None = None,
) -> int:
    """The process of these running tasks has gone. `worker.rescue` decides what follows."""
    changes = (
        f"worker = {Holder.DEAD}, reason = %s, in_doubt = %s, if_lost = COALESCE(%s, if_lost), "
        f"restarts = restarts + {is_restart:d}"
    )
    condition = f"{_claimed(connection, claims)} AND {_IS_RUNNING} AND worker <> {Holder.DEAD}"
    return _update(connection, changes, condition, reason, in_doubt, if_lost)


def lease_abandoned(connection: Connection, claims: Mapping[int, int], owner: int) -> bool:
    """Take or extend a running row's lease. That is not in `due_at`, or a relay would send it."""
    is_free = f"owner IS NULL OR owner = {owner:d} OR aged_from < {_after(connection, -LEASE)}"
    condition = f"{_claimed(connection, claims)} AND {_IS_RUNNING} AND ({is_free})"
    changes = f"owner = {owner:d}, aged_from = {sql.now(connection)}"
    return bool(_update(connection, changes, condition))


def fail_abandoned(
    connection: Connection,
    claims: Mapping[int, int],
    reason: str,
    *,
    in_doubt: bool = False,
    may_start: bool = False,
) -> bool:
    """With `may_start`, a message that the broker still has starts it."""
    changes = (
        f"state = '{State.FAILED}', reason = %s, {_NOBODYS}, ended_at = {sql.now(connection)}, "
        f"in_doubt = %s{', claim = NULL' * may_start}"
    )
    condition = f"{_claimed(connection, claims)} AND {_IS_RUNNING}"
    return bool(_update(connection, changes, condition, reason, in_doubt))


def resend(connection: Connection, ids: Sequence[int], holder: int, sent_before: int) -> int:
    """The broker has lost these. A relay sends them in this order."""
    condition = _unaccounted(connection, ids, holder, sent_before)
    return _update(connection, _due_in_order(connection, ids), condition)


def fail_missing(
    connection: Connection, ids: Sequence[int], sent_before: int, reason: str
) -> list[int]:
    """These have left their queue, yet one that turns up starts. Returns those that failed."""
    changes = (
        f"state = '{State.FAILED}', in_doubt = TRUE, reason = %s, ended_at = {sql.now(connection)}"
    )
    missing = _ids(connection, _unaccounted(connection, ids, Holder.NOBODY, sent_before))
    if not missing:
        return []
    _update(
        connection, changes, _unaccounted(connection, missing, Holder.NOBODY, sent_before), reason
    )
    return _ids(connection, f"{sql.id_among(connection, missing)} AND {_HAS_FAILED}")


def end_missing(
    connection: Connection, row_id: int, sent_before: int, state: str, reason: str, is_hidden: bool
) -> None:
    """Whoever took this task out of its queue has ended all of it but its row."""
    claim = table.random_id()
    with sql.transaction(connection):
        missing = _unaccounted(connection, [row_id], Holder.NOBODY, sent_before)
        _update(connection, f"claim = {claim:d}", missing)
        end(connection, {row_id: claim}, state, printable(reason, 2000), is_hidden)


def expect_later(connection: Connection, row_id: int, delay: float) -> None:
    """The broker delays this message itself, so it is not missing from its queue until then."""
    changes = f"aged_from = {_after(connection, delay)}"
    _update(connection, changes, f"id = {row_id:d} AND {_IS_QUEUED}")


def hand_off(connection: Connection, ids: Sequence[int], sent_before: int) -> None:
    """A consumer that does not report may have taken these. One that we receive gets a new row."""
    _delete(connection, ids, _unaccounted(connection, ids, Holder.NOBODY, sent_before))


# By an operator, and with age.


def replay(connection: Connection, headers: Mapping[int, str], owner: int) -> int:
    """End a lease: each row is due now, with this header, and no failed attempt or restart."""
    cases = " ".join([f"WHEN {row_id:d} THEN %s" for row_id in headers])
    if_parked = f"CASE WHEN state = '{State.PARKED}' THEN"
    changes = (
        f"owner = NULL, claim = NULL, worker = {Holder.NOBODY}, attempts = 0, restarts = 0, "
        "is_revoked = FALSE, error = '', "
        f"due_at = {sql.now(connection)}, marks = CASE id {cases} END, "
        f"reason = {if_parked} reason ELSE '' END, "
        f"state = {if_parked} state ELSE '{State.WAITING}' END"
    )
    return _update(connection, changes, _owned(connection, list(headers), owner), *headers.values())


def delete_failed(connection: Connection, ids: Sequence[int]) -> int:
    """Pruning. It leaves a row that someone has replayed meanwhile, or is replaying."""
    return _delete(connection, ids, f"{_HAS_FAILED} AND owner IS NULL")


def discard_ended(connection: Connection, row_id: int) -> int:
    """Its message goes. Its row stays, since the broker may still have a copy."""
    changes = (
        f"reason = CASE WHEN state = '{State.ERRORED}' THEN %s ELSE %s END, "
        f"state = '{State.REVOKED}', error = '', size = 0, envelope = '', body = %s"
    )
    reasons = "it raised, and was discarded", "it was skipped, and then discarded"
    condition = f"id = {row_id:d} AND {_HAS_ENDED} AND size > 0 AND owner IS NULL"
    return _update(connection, changes, condition, *reasons, b"")


def delete_ended(connection: Connection, ids: Sequence[int]) -> int:
    return _delete(connection, ids, f"{_HAS_ENDED} AND owner IS NULL")


def adopt(connection: Connection, namespace: str, origin: str, ours: str) -> None:
    """Take over the rows of a broker that has been replaced."""
    _update(connection, "origin = %s", "namespace = %s AND origin = %s", ours, namespace, origin)


def delete_foreign(connection: Connection, namespace: str, origin: str, until: int) -> None:
    """Another environment's rows, as in a restored dump. Their tasks are not ours to end."""
    condition = "namespace = %s AND origin = %s AND created_at <= %s"
    found = _ids(connection, condition, namespace, origin, until)
    for ids in sql.chunks(found):
        _delete(connection, ids, "TRUE")


def _update(connection: Connection, changes: str, condition: str, *params: object) -> int:
    statement = f"UPDATE {table.table(connection)} SET {changes} WHERE {condition}"
    return sql.execute(connection, statement, params)


def _delete(
    connection: Connection, ids: Sequence[int], condition: str, are_indexed: bool = True
) -> int:
    name, among = table.table(connection), sql.id_among(connection, ids)
    count = sql.execute(connection, f"DELETE FROM {name} WHERE {among} AND {condition}")
    if count and are_indexed:
        gone = ids if count == len(ids) else {*ids}.difference(_ids(connection, among))
        scope_index.remove(connection, gone)
    return count


def _ids(connection: Connection, condition: str, *params: object) -> list[int]:
    statement = f"SELECT id FROM {table.table(connection)} WHERE {condition}"
    return [row_id for (row_id,) in sql.fetch(connection, statement, params)]


def _claimed(connection: Connection, claims: Mapping[int, int]) -> str:
    """No two rows have the same claim, unless one owner has taken both."""
    held = sql.id_among(connection, set(claims.values()), "claim")
    return f"{sql.id_among(connection, claims)} AND {held}"


def _unaccounted(connection: Connection, ids: Sequence[int], holder: int, sent_before: int) -> str:
    """Queued, and neither received nor sent again since it was missed."""
    among = sql.id_among(connection, ids)
    return f"{among} AND {_IS_QUEUED} AND worker = {holder:d} AND aged_from < {sent_before:d}"


def _due_in_order(connection: Connection, ids: Sequence[int]) -> str:
    places = " ".join([f"WHEN {row_id:d} THEN {place}" for place, row_id in enumerate(ids)])
    return (
        f"state = '{State.WAITING}', worker = {Holder.NOBODY}, "
        f"due_at = {sql.now(connection)} + CASE id {places} END"
    )


def _owned(connection: Connection, ids: Sequence[int], owner: int) -> str:
    return f"{sql.id_among(connection, ids)} AND owner = {owner:d}"


def _after(connection: Connection, seconds: float) -> str:
    return f"{sql.now(connection)} + {span(seconds)}"


# Ending a task that will not run.


@dataclass(frozen=True)
class Skipped:
    """A task ends as REVOKED. `cause` and `reason` are those of `signals.skipped`."""

    cause: str
    reason: str


@dataclass(frozen=True)
class Failure:
    """A task ends as FAILURE. It has a `reason` if its row stays for replay."""

    error: Exception
    reason: str | None


#: Another copy of the message has started, and the result is that one's.
DUPLICATE = Skipped("duplicate", "another copy of it has started")
EXPIRED = Skipped("expired", "it expired before it could run")
REVOKED_BY_ID = Skipped("revoked", "its id was revoked through Celery")


def finalize_rows(
    app: App,
    database: Database,
    owner: int,
    rows: Sequence[Row],
    ending_of: Callable[[Row], tuple[Request, Skipped | Failure]],
    events: Dispatcher | None = None,
) -> int:
    """End the tasks of leased rows, one by one. Returns how many were still ours.

    A row changes only once its task has ended, so that after a crash a relay takes it up again.
    While the result backend is away this raises, and the rows are due again soon.
    """
    lease, count = _Lease(database, owner, {row.id for row in rows}), 0
    try:
        for name in {row.message.task for row in rows}:
            backends.require(app, name)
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
            self.ids = self.database.run(renew, list(self.ids), self.owner, to_end=True)
            self.renewed_at = now

    def renew_if_possible(self) -> None:
        with suppress(Error):
            self.renew_if_due()


def _finalize_row(
    app: App,
    lease: _Lease,
    row: Row,
    request: Request,
    ending: Skipped | Failure,
    events: Dispatcher | None,
) -> None:
    """End one row's task, unless the row is in doubt and another copy may have that to do."""
    database, owner = lease.database, lease.owner
    end_task = partial(finalize, app, request, ending, events, lease.renew_if_possible)
    result = None
    if row.in_doubt or row.state == State.QUEUED:
        result = backends.result_of(app, row.message.task, row.message.task_id).state
    is_on_purpose = isinstance(ending, Skipped) and ending != EXPIRED
    # FAILURE may be an earlier try's, or our own. That is enough only where a person has looked.
    is_discarded = is_on_purpose and row.state == State.FAILED
    has_ended = result == states.SUCCESS or (result == states.FAILURE and is_discarded)
    if has_ended and isinstance(ending, Skipped):
        ending = Skipped(ending.cause, f"{ending.reason}, and its id has a result already")
        database.run(_skip, row, owner, ending)
        announce(request, ending)
    elif result not in (None, states.REVOKED) and not is_on_purpose:
        # It may have run, or be queued. Its result and its workflow are then that copy's.
        since = "has since expired" if ending == EXPIRED else f"now {ending.reason}"
        reason = f"it may have been sent already, and {since}"
        if database.run(fail, row.id, owner, reason):
            database.run(release, [row.id], owner)
            announce(request, Failure(RuntimeError(reason), reason))
    elif isinstance(ending, Skipped):
        end_task()
        database.run(_skip, row, owner, ending)
    elif database.run(fail, row.id, owner, ending.reason or ""):
        end_task()
        database.run(release, [row.id], owner)


def _skip(connection: Connection, row: Row, owner: int, skip: Skipped) -> None:
    if row.is_tracked:
        # A discarded one must not come back with a replay of all that is revoked.
        is_hidden = bool(row.message.header.hidden) or skip.cause == "discarded"
        end(connection, {row.id: owner}, State.REVOKED, printable(skip.reason, 2000), is_hidden)
    else:
        delete(connection, [row])


def finalize(
    app: App,
    request: Request,
    ending: Skipped | Failure,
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
    task, backend = task_sent_as(app, request.task), backend_of(app, request.task)
    error = ending.error if isinstance(ending, Failure) else TaskRevokedError(ending.reason)
    state = states.REVOKED if isinstance(ending, Skipped) else states.FAILURE
    until_done = partial(_until_done, backend, request, while_waiting)
    if stores_errors(task, request):
        until_done(
            "store the result", partial(_store_result, backend, _without_workflow(request), ending)
        )
    has_begun = isinstance(error, WorkerLostError) or getattr(ending, "cause", "") == "guard"
    until_done("release the lock", partial(locks.release, task, request, has_begun))
    with logging_errors(request, "read the workflow"):
        canvas.end_workflow(app, request, error, state, partial(until_done, "end the workflow"))
    facts: dict[str, object]
    if isinstance(ending, Skipped):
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
            # A monitor learns the name from `task-received`, which this task may never have had.
            dispatcher.send(event, uuid=request.id, name=request.task, **facts)
    return None


def finish_skip(app: App, request: Request, skip: Skipped) -> None:
    """Celery has skipped it, and has seen only to its own result and chord. This never waits."""

    def once(step: Callable[[], object]) -> object:
        with logging_errors(request, "finish the skip"):
            return step()
        return None

    once(partial(locks.release, task_sent_as(app, request.task), request))
    rest, error = Context(vars(request), chord=None), TaskRevokedError(skip.reason)
    once(partial(canvas.end_workflow, app, rest, error, states.REVOKED, once))
    announce(request, skip)


def announce(request: Request, ending: Skipped | Failure) -> None:
    """Send our signal, which also writes the line in the log."""
    about = {"task_id": request.id, "queue": queue_of(request)}
    if isinstance(ending, Skipped):
        signals.skipped.emit(request.task, cause=ending.cause, reason=ending.reason, **about)
    elif ending.reason is not None:
        signals.given_up.emit(request.task, reason=ending.reason, **about)


def _store_result(backend: Backend, request: Request, ending: Skipped | Failure) -> None:
    if isinstance(ending, Skipped):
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
                if backends.takes_results(backend):
                    break
            while_waiting()
            time.sleep(1)
        return step()
    return None


@contextmanager
def logging_errors(request: Request, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_if_interrupt(error)
        label = log.label(request.task, request.id)
        log.logger.error("Could not %s of task %s: %s", action, label, describe(error))
