"""What was seen of a queue, or of a database, and must outlast the worker that saw it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from django.db.models import QuerySet

from celery_safeguards.db import rows, schema, sql
from celery_safeguards.db.revocations import key
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import Observation
from celery_safeguards.utils.timestamps import SECOND, span

#: Seconds after another consumer was last seen for which it may still take a queue's messages.
SHARED_FOR = 30
KEEP_FAULTS_FOR = 7 * 24 * 3600
#: Seconds by which two readings of a server's start may differ.
START_JITTER = 3
NOTE_SERVER_EVERY = 30
LOOK_AT_UNREAD_EVERY = 10

_SERVED, _SHARED, _FAULT, _START, _SEEN = "served", "shared", "fault", "start", "seen"
_UNREAD, _CUT, _KNOWN = "unread", "cut", "known"
_THIS_DATABASE = "database"
# An `amount`. A fault that is only used up may still have left messages unacked.
_CLOSED = -1


@dataclass
class QueueHistory:
    #: When one of our workers was first seen on it, and when any other consumer last was.
    served_since: int | None = None
    shared_at: int | None = None
    #: When one of our workers last lost its connection to a broker that counts consumers.
    cut_at: int = 0
    #: Each death or lost connection may have lost, unseen, `amount` messages sent before `at`.
    faults: list[Observation] = field(default_factory=list)

    def may_be_shared(self, sent_at: int) -> bool:
        """Whether a consumer that does not report may have taken a message of this age."""
        return self.shared_at is not None and sent_at < self.shared_at + span(SHARED_FOR)


def _table(connection: Connection) -> QuerySet[Observation]:
    return Observation.objects.using(connection.alias)


def histories(
    connection: Connection, namespace: str, queues: Iterable[str]
) -> dict[str, QueueHistory]:
    found = {queue: QueueHistory() for queue in sorted(queues)}
    by_subject = {key(namespace, queue): history for queue, history in found.items()}
    for subjects in sql.chunks(by_subject):
        for each in _table(connection).filter(subject__in=subjects, amount__gt=_CLOSED):
            if each.kind == _SERVED:
                by_subject[each.subject].served_since = each.at
            elif each.kind == _SHARED:
                by_subject[each.subject].shared_at = each.at
            elif each.kind == _CUT:
                by_subject[each.subject].cut_at = each.at
            elif each.kind == _FAULT:
                by_subject[each.subject].faults.append(each)
    return found


def history(connection: Connection, namespace: str, queue: str) -> QueueHistory:
    return histories(connection, namespace, [queue])[queue]


def note_served(connection: Connection, namespace: str, queue: str, at: int) -> None:
    """Since `at`, or since one of them first ended a task there, if that was earlier."""
    _add(
        connection,
        key(namespace, queue),
        _SERVED,
        min(at, rows.succeeded_at(connection, namespace, queue, last=False) or at),
    )


def note_shared(connection: Connection, namespace: str, queue: str) -> None:
    _set(connection, key(namespace, queue), _SHARED, sql.clock(connection))


def note_cut(connection: Connection, namespace: str, queue: str) -> None:
    _set(connection, key(namespace, queue), _CUT, sql.clock(connection))


def note_unread(connection: Connection, namespace: str, queue: str) -> None:
    """The queue has messages, and none of our workers. `amount` is when that was last seen."""
    now, subject = sql.clock(connection), key(namespace, queue)
    if not _still_unread(connection, now).filter(subject=subject).update(amount=now):
        _set(connection, subject, _UNREAD, now, now)


def unread_since(connection: Connection, namespace: str, queues: Iterable[str]) -> dict[str, int]:
    names = {key(namespace, queue): queue for queue in queues}
    found = _still_unread(connection, sql.clock(connection)).filter(subject__in=list(names))
    return {names[each.subject]: each.at for each in found}


def _still_unread(connection: Connection, now: int) -> QuerySet[Observation]:
    return _table(connection).filter(kind=_UNREAD, amount__gt=now - span(2 * LOOK_AT_UNREAD_EVERY))


def note_fault(
    connection: Connection, namespace: str, queue: str, event: object, at: int, amount: int
) -> None:
    """Several workers may note one `event`, and it counts once."""
    if amount > 0:
        _add(connection, key(namespace, queue), _FAULT, at, amount, event)


def close_faults(connection: Connection, faults: list[Observation]) -> None:
    """No row is left whose message they may have lost."""
    _table(connection).filter(id__in=[fault.id for fault in faults]).update(amount=_CLOSED)


def spend_faults(connection: Connection, faults: list[Observation], count: int) -> None:
    """They have explained this many lost messages, the earliest first."""
    for fault in sorted(faults, key=lambda each: each.at):
        if spent := min(count, fault.amount):
            same = _table(connection).filter(id=fault.id, amount=fault.amount)
            same.update(amount=fault.amount - spent)
            count -= spent


def forget_faults(connection: Connection) -> None:
    """Not the ORM's `delete`, whose `atomic` fails inside our own transaction."""
    until = sql.clock(connection) - span(KEEP_FAULTS_FOR)
    statement = f"DELETE FROM {schema.table(connection, schema.OBSERVATIONS)} WHERE kind = %s"
    sql.execute(connection, f"{statement} AND at < %s", [_FAULT, until])


def restarted_at(connection: Connection) -> int:
    """The database may have forgotten what was written before this instant.

    That is its server's start. After a failover, it is when the other server was first seen, so
    call this regularly.
    """
    if connection.vendor == "sqlite":
        return 0
    now = sql.clock(connection)
    if connection.vendor == "postgresql":
        since_start = "date_part('epoch', statement_timestamp() - pg_postmaster_start_time())"
        started_at = now - span(sql.fetch(connection, f"SELECT {since_start}")[0][0])
    else:
        [(_, uptime)] = sql.fetch(connection, "SHOW GLOBAL STATUS LIKE 'Uptime'")
        started_at = now - int(uptime) * SECOND
    # A restored dump has another identity, on a server that may have been up for long.
    identity = int(schema.require(connection).identity, 16)
    known = {each.kind: each for each in _table(connection).filter(subject=_THIS_DATABASE)}
    if (last := known.get(_START)) is None or _SEEN not in known:
        at = started_at
    elif known[_SEEN].amount != identity:
        at = now
    elif abs(last.amount - started_at) <= span(START_JITTER):
        if now - known[_SEEN].at < span(NOTE_SERVER_EVERY):
            return max(last.at, started_at)
        at = max(last.at, started_at)
    else:  # One that was up while the last was still seen is another server.
        at = started_at if started_at > known[_SEEN].at else now
    with sql.transaction(connection):
        _set(connection, _THIS_DATABASE, _START, at, started_at)
        _set(connection, _THIS_DATABASE, _SEEN, now, identity)
    return at


def known_since(connection: Connection) -> int:
    """When a worker first saw the database with its identity, which a restored dump changes."""
    identity = schema.require(connection).identity
    first = _table(connection).filter(id=_id(_THIS_DATABASE, _KNOWN, identity))
    if known := first.first():
        return known.at
    _add(connection, _THIS_DATABASE, _KNOWN, sql.clock(connection), event=identity)
    return first.get().at


def _set(connection: Connection, subject: str, kind: str, at: int, amount: int = 1) -> None:
    same = _table(connection).filter(id=_id(subject, kind))
    if not same.update(at=at, amount=amount):
        _add(connection, subject, kind, at, amount)


def _id(subject: str, kind: str, event: object = "") -> str:
    return key(subject, f"{kind} {event}")


def _add(
    connection: Connection, subject: str, kind: str, at: int, amount: int = 1, event: object = ""
) -> None:
    """Unless it is there. Not `bulk_create`, whose `atomic` would not see our own transaction."""
    sql.execute(
        connection,
        f"INSERT INTO {schema.table(connection, schema.OBSERVATIONS)} "
        f"(id, subject, kind, at, amount) VALUES ({sql.placeholders(5)}) "
        f"{sql.unless_present(connection)}",
        [_id(subject, kind, event), subject, kind, at, amount],
    )
