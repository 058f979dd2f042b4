"""A pool of links to one broker, which stops trying while the broker is away."""

import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from threading import BoundedSemaphore, Lock, Thread
from time import monotonic, sleep

from celery import Celery
from kombu import Connection
from kombu.utils.imports import symbol_by_name

from celery_safeguards import log
from celery_safeguards.broker.link import Link, Report
from celery_safeguards.message import Message
from celery_safeguards.text import describe

CALLER_TIMEOUT = 1
BACKGROUND_TIMEOUT = 3
PROBE_EVERY = 0.5
MOST_LINKS = 10

_LINKS = {
    "redis": "celery_safeguards.broker.redis:RedisLink",
    "amqp": "celery_safeguards.broker.rabbitmq:RabbitMQLink",
    "sqs": "celery_safeguards.broker.link:SQSLink",
}


def address_of(connection: Connection) -> tuple[str, ...]:
    """The same for any two connections to one broker, connected or not, after a failover too."""
    return tuple(sorted(connection.alt)) or (connection.as_uri().replace("localhost", "127.0.0.1"),)


class Publisher:
    def __init__(self, template: Connection, timeout: float) -> None:
        self.template = template
        self.address: str = template.as_uri()
        self.identity = address_of(template)
        self.timeout = timeout
        #: Set while the broker is away. A thread clears it, so that no caller waits to find out.
        self.outage: Exception | None = None
        driver = template.get_transport_cls().driver_type
        self._link_class: type[Link] = symbol_by_name(_LINKS.get(driver, Link))
        self._idle: list[Link] = []
        self._slots = BoundedSemaphore(MOST_LINKS)
        self._watching = Lock()
        self._closed = False

    def publish(self, messages: Sequence[Message]) -> Report:
        """Publish some or all of the messages. Unless there is an outage, at least one is tried."""
        report = Report()
        with self._slots:
            report.outage = self.outage
            if report.outage is None:
                try:
                    self._send(messages, report)
                except Exception as error:
                    report.outage = error
                    self._note_outage(error)
        return report

    def _send(self, messages: Sequence[Message], report: Report) -> None:
        with suppress(IndexError):
            reused = self._idle.pop()
            started = monotonic()
            try:
                return self._send_on(reused, messages, report)
            except Exception:
                # A quick failure is an idle link that was dropped. A slow one is an outage.
                if monotonic() - started > self.timeout / 2:
                    raise
                if report.sent or report.refused:
                    return None
        return self._send_on(self._link_class(self.template, self.timeout), messages, report)

    def _send_on(self, link: Link, messages: Sequence[Message], report: Report) -> None:
        try:
            link.send(messages, report)
        except BaseException:
            link.close()
            raise
        try:
            for position in report.sent:
                if event := messages[position].event:
                    link.announce(Message(**event))
        except Exception as error:
            log.once(logging.WARNING, "event", "Lost a task-sent event: %s", describe(error))
            link.close()
        else:
            self._idle.append(link)

    def is_proven_up(self) -> bool:
        """Whether the broker takes messages now, so that a batch failed by a fault of its own."""
        return self._link_class.probe_is_proof and self._recover()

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
            Thread(target=self._watch, name="safeguards-probe", daemon=True).start()

    def _watch(self) -> None:
        while True:
            sleep(PROBE_EVERY)
            if self._closed or self._recover():
                self._watching.release()
                # A new outage may have begun since the probe, and found this thread still here.
                if self._closed or self.outage is None or not self._watching.acquire(False):
                    return

    def _recover(self) -> bool:
        self._close_idle()
        try:
            link = self._link_class(self.template, self.timeout)
        except Exception:
            return False
        try:
            link.probe()
        except Exception:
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
        self._closed = True
        self._close_idle()


_publishers: dict[tuple[Celery, str], Publisher] = {}
_parents_publishers: list[Publisher] = []


def for_callers(app: Celery) -> Publisher:
    """The process's shared publisher, which never holds a request up for long."""
    key = (app, str(app.conf.broker_write_url))
    if key not in _publishers:
        _publishers.setdefault(key, Publisher(app.connection_for_write(), CALLER_TIMEOUT))
    return _publishers[key]


def for_background(app: Celery) -> Publisher:
    """A new, more patient publisher. Its owner closes it."""
    return Publisher(app.connection_for_write(), BACKGROUND_TIMEOUT)


def _after_fork_in_child() -> None:
    # Kept, not closed: the sockets are still the parent's.
    _parents_publishers.extend(_publishers.values())
    _publishers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
