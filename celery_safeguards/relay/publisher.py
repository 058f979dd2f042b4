"""A pool of links to one broker, which stops trying while the broker is away."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import inf
from threading import BoundedSemaphore, Event, Lock, Thread
from time import monotonic

from celery import Celery
from celery.exceptions import SoftTimeLimitExceeded
from kombu import Connection
from kombu.utils.imports import symbol_by_name

from celery_safeguards.message import Message
from celery_safeguards.relay.transport import Link, Report, Unanswered
from celery_safeguards.utils import log
from celery_safeguards.utils.text import describe

CALLER_TIMEOUT = 1
BACKGROUND_TIMEOUT = 3
PROBE_EVERY = 0.5
PROBE_PATIENCE = 60
MOST_LINKS = 10
#: Companions go one by one, between the publishing of a batch and the deletion of its rows.
MOST_WITH_COMPANIONS = 100

# Two apps with one URL and a different value for one of these do not see each other's queues.
_PARTITIONS = ("global_keyprefix", "master_name", "queue_name_prefix", "region", "data_folder_out")

_LINKS = {
    "redis": "celery_safeguards.relay.redis:RedisLink",
    "amqp": "celery_safeguards.relay.rabbitmq:RabbitMQLink",
    "sqs": "celery_safeguards.relay.sqs:SQSLink",
}


def address_of(connection: Connection) -> tuple[str, ...]:
    """The same for any two connections to one broker, connected or not, after a failover too."""
    urls = sorted(connection.alt) or [connection.as_uri().replace("localhost", "127.0.0.1")]
    return (*urls, *(str(connection.transport_options.get(name) or "") for name in _PARTITIONS))


def _link_class(connection: Connection) -> type[Link]:
    driver = connection.get_transport_cls().driver_type
    return symbol_by_name(_LINKS.get(driver, Link))  # type: ignore[no-any-return]


def publish_once(connection: Connection, message: Message) -> None:
    """Publish on a link of its own, or raise."""
    link, report = _link_class(connection)(connection, BACKGROUND_TIMEOUT), Report()
    try:
        link.send([message], report)
        for _, error in report.refused:
            raise error
        _send_companions(link, [message])
    finally:
        link.close()


def _send_companions(link: Link, messages: Iterable[Message]) -> bool:
    """False if the link is of no further use."""
    try:
        for message in messages:
            for companion in message.companions:
                link.announce(Message(**companion))
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        log.once(logging.WARNING, "event", "Lost a task-sent event: %s", describe(error))
        return False
    return True


class Publisher:
    def __init__(self, template: Connection, timeout: float) -> None:
        self.template = template
        self.address: str = template.as_uri()
        self.identity = address_of(template)
        self.timeout = timeout
        #: Set while the broker is away. A thread clears it, so that no caller waits to find out.
        self.outage: Exception | None = None
        self.link_class = _link_class(template)
        self._idle: list[Link] = []
        self._slots = BoundedSemaphore(MOST_LINKS)
        self._watching = Lock()
        self._closed = Event()

    def publish(
        self, messages: Sequence[Message], start_by: float = inf, is_patient: bool = False
    ) -> Report:
        """Publish some or all of the messages.

        At least one is tried, unless there is an outage, or no link is free before `start_by`.
        A caller that `is_patient` has to call the report's `await_late`, if it has one.
        """
        report = Report()
        if messages and messages[0].companions:
            messages = messages[:MOST_WITH_COMPANIONS]
        with self._slots:
            report.outage = self.outage
            if report.outage is None and monotonic() <= start_by:
                try:
                    self._send(messages, report, start_by)
                except SoftTimeLimitExceeded:
                    raise
                except Exception as error:
                    report.outage = error
                    self._note_outage(error)
                    if report.await_late and not is_patient:
                        report.await_late(0)
                        report.await_late = None
        return report

    def _send(self, messages: Sequence[Message], report: Report, start_by: float) -> None:
        try:
            reused = self._idle.pop()
        except IndexError:
            pass
        else:
            started = monotonic()
            try:
                return self._send_on(reused, messages, report)
            except (SoftTimeLimitExceeded, Unanswered):
                raise
            except Exception:
                # A quick failure is an idle link that was dropped. A slow one is an outage.
                if monotonic() - started > self.timeout / 2:
                    raise
                if report.sent or report.refused:
                    return None
        link = self.link_class(self.template, self.timeout)
        if monotonic() > start_by:  # Connecting was slow, and the rows may be a relay's by now.
            return self._idle.append(link)
        return self._send_on(link, messages, report)

    def _send_on(self, link: Link, messages: Sequence[Message], report: Report) -> None:
        try:
            link.send(messages, report)
            is_usable = _send_companions(link, (messages[position] for position in report.sent))
        except Unanswered:
            report.await_late = link.finish_late
            raise
        except BaseException:
            link.close()
            raise
        if is_usable:
            self._idle.append(link)
        else:
            link.close()

    def is_proven_up(self) -> bool:
        """Whether the broker takes messages now, so that a batch failed by a fault of its own."""
        return self.recover(needs_proof=True)

    def _note_outage(self, error: Exception) -> None:
        self.outage = error
        log.once(
            logging.WARNING,
            self,
            "Cannot publish to %s (%s). Tasks wait in the database until it is back.",
            self.address,
            describe(error),
        )
        if self._watching.acquire(blocking=False):
            try:
                Thread(target=self._watch, name="safeguards-probe", daemon=True).start()
            except RuntimeError:  # With no thread to find out, the next caller has to.
                self.outage = None
                self._watching.release()

    def _watch(self) -> None:
        # Not `time.sleep`, which blocks every greenlet if it was imported before gevent's patch.
        while not self._closed.wait(PROBE_EVERY):
            if self.recover(PROBE_PATIENCE):
                self._watching.release()
                # A new outage may have begun since the probe, and found this thread still here.
                if self.outage is None or not self._watching.acquire(blocking=False):
                    return

    def recover(self, patience: float = 0, *, needs_proof: bool = False) -> bool:
        """End the outage, if the broker is back."""
        self._close_idle()
        try:
            link = self.link_class(self.template, self.timeout)
        except Exception:
            return False
        is_back = False
        with suppress(Exception):
            is_back = link.probe(patience) or not needs_proof
        if not is_back:
            link.close()
            return False
        self._idle.append(link)
        self.outage = None
        if log.resolved(self):
            log.logger.info("Publishing to %s again.", self.address)
        return True

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    def close(self) -> None:
        self._closed.set()
        self._close_idle()


_publishers: dict[Celery, Publisher] = {}
_parents_publishers: list[Publisher] = []


def for_callers(app: Celery) -> Publisher:
    """The process's shared publisher, which never holds a request up for long."""
    if app not in _publishers:
        _publishers.setdefault(app, Publisher(app.connection_for_write(), CALLER_TIMEOUT))
    return _publishers[app]


def for_background(app: Celery) -> Publisher:
    """A new, more patient publisher. Its owner closes it."""
    return Publisher(app.connection_for_write(), BACKGROUND_TIMEOUT)


def for_returns(app: Celery, usual: Publisher) -> Publisher:
    """For putting a message back on its queue, which is on the broker that workers read."""
    template = app.connection_for_read()
    is_same = address_of(template) == usual.identity
    return usual if is_same else Publisher(template, BACKGROUND_TIMEOUT)


def _after_fork_in_child() -> None:
    # Kept, not closed: the sockets are still the parent's.
    _parents_publishers.extend(_publishers.values())
    _publishers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
