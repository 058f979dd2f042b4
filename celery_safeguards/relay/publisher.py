"""Publishing to one broker with the user's own settings, from a thread that a caller can leave.

The connections are those of a kombu pool, with its limit and its time-outs. So a publish takes as
long as stock Celery's would, and it is the wait for it that is short.
"""

import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from socket import getdefaulttimeout
from time import monotonic
from typing import TypeVar

from kombu import Connection
from kombu.connection import ConnectionPool
from kombu.exceptions import LimitExceeded
from kombu.utils.imports import symbol_by_name

from celery_safeguards.compat.kombu import forget_sockets
from celery_safeguards.message import Message
from celery_safeguards.relay.markers import Markers
from celery_safeguards.relay.transport import PublishResult, Transport
from celery_safeguards.utils import log, threads
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import describe, digest
from celery_safeguards.utils.threads import Job, PerProcess

R = TypeVar("R")

#: Seconds with no progress after which the broker counts as away. A login gets one more.
ANSWER_WITHIN = 1
PROBE_EVERY = 0.5
#: Seconds within which a failure means an idle connection that was dropped, and not an outage.
STALE_WITHIN = 0.5

# Two apps with one URL and a different value for one of these do not see each other's queues.
_PARTITIONS = ("global_keyprefix", "master_name", "queue_name_prefix", "region", "data_folder_out")

# By the module of the channel's class: a third party's may store its queues in a way of its own.
_TRANSPORTS = {
    "kombu.transport.pyamqp": "celery_safeguards.relay.rabbitmq:RabbitMQTransport",
    "kombu.transport.redis": "celery_safeguards.relay.redis:RedisTransport",
    "kombu.transport.SQS": "celery_safeguards.relay.sqs:SQSTransport",
}


def address_of(connection: Connection) -> tuple[str, ...]:
    """The same for any two connections to one broker, connected or not, after a failover too."""
    urls = sorted(connection.alt) or [connection.as_uri().replace("localhost", "127.0.0.1")]
    return (*urls, *(str(connection.transport_options.get(name) or "") for name in _PARTITIONS))


def _marker_of_address(connection: Connection) -> str:
    """With no user or password. SQS's URL names no account, but its queues' URLs do."""
    queues = connection.transport_options.get("predefined_queues") or {}
    accounts = sorted({str(queue.get("url")).rpartition("/")[0] for queue in queues.values()})
    return digest(*(re.sub(r"//[^/]*@", "//", part) for part in address_of(connection)), *accounts)


_markers: PerProcess[Markers] = PerProcess(Markers)


def transport_class(connection: Connection) -> type[Transport]:
    theirs = connection.get_transport_cls()
    channel = getattr(theirs, "Channel", None) or getattr(theirs, "Connection", theirs)
    modules = [base.__module__ for base in channel.__mro__]
    # Subclasses of Redis's channel may push in other ways. The others' only add to theirs.
    known = [m for m in modules if m in _TRANSPORTS and (m == modules[0] or "redis" not in m)]
    found: type[Transport] = symbol_by_name(_TRANSPORTS[known[0]]) if known else Transport
    return found


class Publisher:
    def __init__(self, pool: ConnectionPool) -> None:
        self._pool = pool
        self.template: Connection = pool.connection
        self.url: str = self.template.as_uri()
        self.address = address_of(self.template)
        self.transport_class = transport_class(self.template)
        #: Such a broker, as in a test, ends with this process.
        self.is_in_memory = self.template.get_transport_cls().driver_type == "memory"
        keeps_markers = self.transport_class.keeps_markers
        self.markers = _markers(_marker_of_address(self.template), keeps_markers)
        self._syncing: Job[None] | None = None
        #: Set while the broker is away. A thread clears it, so that no caller waits to find out.
        self.outage: Exception | None = None
        self._probing = threading.Lock()
        self._closed = threading.Event()

    def publish(
        self, messages: Sequence[Message], *, may_leave: bool = False, in_outage_too: bool = False
    ) -> PublishResult:
        """Publish, and wait for as long as stock Celery would. By default not in an outage.

        With `may_leave`, a silent broker is not waited for, and may yet get the messages.
        """
        if (outage := self.outage) and not in_outage_too:
            return PublishResult(outage=outage)
        attempt = Attempt(self, messages).start()
        while not attempt.wait(PROBE_EVERY):
            if may_leave and attempt.is_stalled():
                return PublishResult(outage=TimeoutError("the broker did not answer in time"))
        return attempt.result

    def send(
        self, messages: Sequence[Message], result: PublishResult, lent: Connection | None = None
    ) -> None:
        """Publish in this thread. A failure of the broker ends up in the result, and no more."""
        try:
            self.on_transport(partial(self._send, messages, result), result, lent)
        except Exception as error:
            result.outage = error

    def _send(
        self, messages: Sequence[Message], result: PublishResult, transport: Transport
    ) -> None:
        if self.markers.is_due:  # First, or these would seem older than the broker's data.
            self.markers.sync(transport)
        transport.send(messages, result)
        _send_companions(messages, result, transport)

    def ask(self, question: Callable[[Transport], R]) -> R:
        return self.on_transport(question, PublishResult())

    def sync_markers(self, wait: float) -> None:
        """If that is due. It goes on after the wait, and the next publish reports any failure."""
        is_syncing = self._syncing and self._syncing.is_running
        if self.markers.is_due and not (self.outage or is_syncing):
            self.markers.put_off()
            sync = partial(self.ask, self.markers.sync)
            job = self._syncing = Job(sync)
            job.start().wait(wait)

    def require_markers(self) -> None:
        """Sync them now, and wait for as long as a publish would."""
        try:
            self.ask(self.markers.sync)
        except Exception as error:
            self.note_outage(error)

    def on_transport(
        self, work: Callable[[Transport], R], result: PublishResult, lent: Connection | None = None
    ) -> R:
        """Run `work` on a connection of the pool, and once more if that had been dropped."""
        with self._acquire(lent) as connection:
            was_connected, started = connection.connected, monotonic()
            try:
                return self._on_connection(connection, work, result)
            except Exception:
                is_stale = was_connected and monotonic() - started < STALE_WITHIN
                if not is_stale or result.sent or result.refused:
                    raise
            return self._on_connection(connection, work, result)

    @contextmanager
    def _acquire(self, lent: Connection | None) -> Iterator[Connection]:
        connection = lent or self._pool.acquire(block=True)
        try:
            if vars(connection).setdefault("safeguards_pid", os.getpid()) != os.getpid():
                forget_sockets(connection)
                connection.safeguards_pid = os.getpid()
            yield connection
        finally:
            if not lent:
                self._pool.release(connection)

    def is_exhausted(self) -> bool:
        """Whether the pool has no connection to give that is open already or will be kept."""
        with suppress(LimitExceeded):
            if self._pool.limit:
                self._pool.release(self._pool.acquire())
                return False
        return True

    def _on_connection(
        self, connection: Connection, work: Callable[[Transport], R], result: PublishResult
    ) -> R:
        try:
            if not connection.connected:
                result.progressed_at = monotonic() + ANSWER_WITHIN
                failovers = max(len(connection.alt) - 1, 0)
                connection.ensure_connection(max_retries=failovers, interval_start=0)
            transport = vars(connection).get("safeguards_transport")
            if transport is None or transport.channel is not connection.default_channel:
                transport = connection.safeguards_transport = self.transport_class(connection)
            return work(transport)
        except BaseException:
            vars(connection).pop("safeguards_transport", None)
            with suppress(Exception):
                connection.collect(getdefaulttimeout())  # It sets that for the whole process.
            raise

    def note_outage(self, error: Exception) -> None:
        template = "Cannot publish to %s (%s). Tasks wait in the database until it is back."
        log.once(logging.WARNING, self, template, self.url, describe(error))
        if threads.are_available():  # With no thread to find out, the next caller has to.
            self.outage = error
            if self._probing.acquire(blocking=False):
                Job(self._probe_until_back).start()

    def end_outage(self) -> None:
        self.outage = None
        if log.resolved(self):
            log.logger.info("Publishing to %s again.", self.url)

    def _probe_until_back(self) -> None:
        while not self._closed.wait(PROBE_EVERY):
            if self.outage is None or self.recover():
                self._probing.release()
                # A new outage may have begun since the probe, and found this thread still here.
                if self.outage is None or not self._probing.acquire(blocking=False):
                    return

    def recover(self, *, needs_proof: bool = False) -> bool:
        """End the outage if the broker is back. Not every broker can prove to take messages."""
        try:
            is_proven = self.ask(self._probe)
        except Exception:
            return False
        if is_back := is_proven or not needs_proof:
            self.end_outage()
        return is_back

    def _probe(self, transport: Transport) -> bool:
        is_proven = transport.probe()
        if self.markers.is_supported:  # It may have come back empty.
            self.markers.sync(transport)
        return is_proven

    def close(self) -> None:
        """For a publisher with a pool of its own. A publish that is under way goes on."""
        self._closed.set()
        with suppress(LimitExceeded):
            connection = self._pool.acquire()
            with suppress(Exception):
                connection.collect(getdefaulttimeout())
            self._pool.release(connection)


def _send_companions(
    messages: Sequence[Message], result: PublishResult, transport: Transport
) -> None:
    try:
        for position in result.sent:
            for companion in messages[position].companions:
                transport.announce(Message(**companion))
                result.progressed_at = monotonic()
    except Exception as error:
        log.once(logging.WARNING, "event", "Lost a task-sent event: %s", describe(error))


class Attempt:
    """One batch on its way to the broker.

    `lent` is a connection that the caller holds. It is used if the pool has no other to give.
    """

    def __init__(
        self, publisher: Publisher, messages: Sequence[Message], lent: Connection | None = None
    ) -> None:
        self.result = PublishResult()
        self._publisher, self._messages = publisher, messages
        self.lent = lent if lent and publisher.is_exhausted() else None
        self._job = Job(self._run)
        self._has_stalled = False

    def start(self) -> "Attempt":
        self._job.start()
        return self

    def _run(self) -> None:
        self._publisher.send(self._messages, self.result, self.lent)
        if self.result.outage:
            self._publisher.note_outage(self.result.outage)
        elif self.result.sent:
            self._publisher.end_outage()

    def wait(self, timeout: float | None = None) -> bool:
        return self._job.wait(timeout)

    def is_stalled(self) -> bool:
        """Whether the broker has been silent for too long, which then counts as an outage."""
        if not self._has_stalled and monotonic() - self.result.progressed_at > ANSWER_WITHIN:
            self._has_stalled = True
            self._publisher.note_outage(TimeoutError("the broker did not answer in time"))
        return self._has_stalled

    def cancel_unless_started(self) -> bool:
        """A signal's exception may have cut `start` short. True if nothing will be sent."""
        if not self._job.is_started:
            self.result.deadline = 0
        return not self._job.is_started


def for_callers(app: App) -> Publisher:
    """The publisher on the app's own pool, which stock Celery's calls use too.

    kombu gives apps with the same settings the same pool, so short-lived apps open nothing more.
    """
    pool = app.pool
    if "safeguards_publisher" not in vars(pool):
        vars(pool).setdefault("safeguards_publisher", PerProcess(partial(Publisher, pool)))
    shared: Publisher = pool.safeguards_publisher()
    return shared


class _PrivatePool(ConnectionPool):  # type: ignore[misc]
    close_after_fork = False  # A pool process would shut down the socket of its worker's relay.


def for_background(connection: Connection) -> Publisher:
    """A new publisher on one connection, which takes none from the app. Its owner closes it."""
    return Publisher(_PrivatePool(connection, limit=1))
