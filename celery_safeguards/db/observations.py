"""What was seen of a queue, or of a database, and must outlast the worker that saw it."""

from dataclasses import dataclass, field

from django.db.models import QuerySet

from celery_safeguards.db import schema, sql
from celery_safeguards.db.revocations import key
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import Observation
from celery_safeguards.utils.timestamps import SECOND, span

#: Seconds after another consumer was last seen for which it may still take a queue's messages.
SHARED_FOR = 30
KEEP_FAULTS_FOR = 7 * 24 * 3600
#: Seconds by which two readings of a server's start may differ.
START_JITTER = 3

_SERVED, _SHARED, _FAULT, _START = "served", "shared", "fault", "start"


@dataclass
class QueueHistory:
    #: When one of our workers was first seen on it, and when any other consumer last was.
    served_since: int | None = None
    shared_at: int | None = None
    #: Each death or lost connection. Its `amount` is how many messages it may have lost unseen.
    faults: list[Observation] = field(default_factory=list)

    def may_be_shared(self, sent_at: int) -> bool:
        """Whether a consumer that does not report may have taken a message of this age."""
        return self.shared_at is not None and sent_at < self.shared_at + span(SHARED_FOR)


def _table(connection: Connection) -> QuerySet[Observation]:
    return Observation.objects.using(connection.alias)


def history(connection: Connection, namespace: str, queue: str) -> QueueHistory:
    found = QueueHistory()
    for each in _table(connection).filter(subject=key(namespace, queue), amount__gt=0):
        if each.kind == _SERVED:
            found.served_since = each.at
        elif each.kind == _SHARED:
            found.shared_at = each.at
        elif each.kind == _FAULT:
            found.faults.append(each)
    return found


def note_served(connection: Connection, namespace: str, queue: str) -> None:
    _add(connection, key(namespace, queue), _SERVED, sql.clock(connection))


def note_shared(connection: Connection, namespace: str, queue: str) -> None:
    now = sql.clock(connection)
    _table(connection).filter(id=_add(connection, key(namespace, queue), _SHARED, now)).update(
        at=now
    )


def note_fault(
    connection: Connection, namespace: str, queue: str, event: object, amount: int
) -> None:
    """Several workers may note one `event`, and it counts once."""
    if amount > 0:
        _add(connection, key(namespace, queue), _FAULT, sql.clock(connection), amount, event)


def close_faults(connection: Connection, faults: list[Observation]) -> None:
    """What they lost has been found, or there was nothing."""
    _table(connection).filter(id__in=[fault.id for fault in faults]).update(amount=0)


def forget_faults(connection: Connection) -> None:
    until = sql.clock(connection) - span(KEEP_FAULTS_FOR)
    _table(connection).filter(kind=_FAULT, at__lt=until).delete()


def restarted_at(connection: Connection) -> int:
    """The database may have forgotten what was written before this instant.

    That is its server's start. After a failover, it is when the other server was first seen.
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
    identity = schema.require(connection).identity
    last = _table(connection).filter(kind=_START).order_by("-at").first()
    if last is None:
        _add(connection, identity, _START, started_at, started_at)
        return started_at
    if last.subject == identity and abs(last.amount - started_at) <= span(START_JITTER):
        return max(last.at, started_at)
    is_restart = last.subject == identity and last.at < started_at and _is_primary(connection)
    at = started_at if is_restart else now
    _table(connection).filter(id=last.id).update(subject=identity, at=at, amount=started_at)
    return at


def _is_primary(connection: Connection) -> bool:
    """Whether the server has taken writes ever since it started, as far as that shows."""
    if connection.vendor != "postgresql":
        return False
    return bool(sql.fetch(connection, "SELECT pg_last_wal_receive_lsn() IS NULL")[0][0])


def _add(
    connection: Connection, subject: str, kind: str, at: int, amount: int = 1, event: object = ""
) -> str:
    """Unless it is there. Returns its id."""
    new = Observation(key(subject, f"{kind} {event}"), subject, kind, at, amount)
    _table(connection).bulk_create([new], ignore_conflicts=True)
    return new.id
