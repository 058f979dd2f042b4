"""A process's signs of life, from its start to its exit. `deaths` reads those of the others.

They are its record, a lock on a file, a lock in the database, and its name in the broker. The last
three end with the process, and go on while it is frozen.
"""

import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from tempfile import gettempdir
from time import monotonic

from django.db import Error

from celery_safeguards import conf
from celery_safeguards.db import observations, workers
from celery_safeguards.db.connections import Database
from celery_safeguards.db.pool import pools
from celery_safeguards.db.rows import random_id
from celery_safeguards.db.sql import Connection
from celery_safeguards.db.workers import Facts
from celery_safeguards.relay import publisher
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.transport import Transport
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import digest
from celery_safeguards.utils.threads import Background

RETURN_AFTER = 0.5


def name_in_broker(worker: int) -> str:
    return f"celery_safeguards.worker.{worker}"


class FileLock:
    """Forked pool processes inherit it, so it is free only once all of them have gone too."""

    def __init__(self, worker: int) -> None:
        # With the host's name, since a shared folder need not share its locks.
        self._name = f"celery_safeguards.{digest(socket.gethostname())}.{worker}.lock"

    def take(self) -> None:
        with suppress(OSError):  # A container may have no folder to write in.
            descriptor = os.open(self._path(), os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o644)
            try:
                _lock(descriptor, is_exclusive=True)
            except OSError:
                self.remove()
                os.close(descriptor)

    def is_taken(self) -> bool | None:
        """None if it is another host's."""
        try:
            with self._path().open("rb") as file:
                _lock(file.fileno(), is_exclusive=False)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False

    def remove(self) -> None:
        with suppress(OSError):
            self._path().unlink()

    def _path(self) -> Path:
        return Path(gettempdir(), self._name)


def _lock(descriptor: int, is_exclusive: bool) -> None:
    if sys.platform == "win32":
        raise OSError("Windows has no flock")
    import fcntl

    fcntl.flock(descriptor, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)


class Presence:
    """Make it before the pool forks."""

    def __init__(self, app: App, hostname: str, facts: Callable[[], Facts]) -> None:
        self.id, self._app, self._hostname, self._read_facts = random_id(), app, hostname, facts
        self._file_lock = FileLock(self.id)
        self._file_lock.take()
        #: When it last could not reach the database or the broker. Nor could the others, perhaps.
        self.troubled_at = self.database_failed_at = -inf
        self._has_session = self._is_on_broker = self._is_leaving = self._has_reconnected = False
        self._written: tuple[str, Facts] | None = None
        self._next_beat = 0.0
        self._threads: list[Background] = []

    def start(self, environment: Environment, *, on_broker: bool) -> None:
        self._environment, self._database = environment, Database(background=True)
        pools(conf.settings().database, True).set_up = self._lock_session
        self._threads = [Background(self._app, "worker's record", self._beat, max_back_off=1)]
        if on_broker:
            broker = publisher.for_background(self._app.connection_for_write())
            if broker.transport_class.shows_presence:
                attend = partial(self._attend, broker)
                self._threads.append(Background(self._app, "presence", attend, broker.close))
        for thread in self._threads:
            thread.start()

    @property
    def is_recorded(self) -> bool:
        return self._written is not None

    def note_trouble(self, error: Exception) -> None:
        self.troubled_at, self._next_beat = monotonic(), 0
        if isinstance(error, Error):
            self.database_failed_at = self.troubled_at

    def write(self) -> None:
        facts = replace(
            self._read_facts(), has_session=self._has_session, is_on_broker=self._is_on_broker
        )
        new = self._database.run(self._environment.origin), facts
        if new != self._written or monotonic() >= self._next_beat:
            namespace = self._environment.namespace
            self._database.run(workers.beat, self.id, namespace, new[0], self._hostname, facts)
            self._written, self._next_beat = new, monotonic() + workers.BEAT_EVERY

    def leave(self, is_for_good: bool) -> None:
        """Unless `is_for_good`, the record stays, and another worker sees to what is left."""
        self._is_leaving = True
        for thread in self._threads:
            thread.stop()
        if self._threads:
            self._threads[0].join(1)
        if self.is_recorded:
            self._database.run(workers.leave, self.id) if is_for_good else self.write()
        if is_for_good:  # Last: if the record stays, the free lock proves that it has gone.
            self._file_lock.remove()

    def _lock_session(self, connection: Connection) -> None:
        # Once true, it stays: on MySQL, sessions that a fault left open may have both locks.
        self._has_session = workers.lock_session(connection, self.id) or self._has_session
        if self.is_recorded:
            self._has_reconnected = True
            self._threads[0].wake()

    def _beat(self) -> float:
        is_first = not self.is_recorded
        try:
            self.write()
            if self._has_reconnected:  # Until a failover is noticed, all that is sent is in doubt.
                self._has_reconnected = False
                self._database.run(observations.restarted_at)
        except Exception as error:
            self.note_trouble(error)
            raise
        return 0 if is_first else 1

    def _attend(self, broker: publisher.Publisher) -> float | None:
        def is_wanted() -> bool:
            if not self._is_on_broker:
                self._is_on_broker = True
                self._threads[0].wake()
            return not self._is_leaving

        def attend(transport: Transport) -> None:
            try:
                transport.attend(name_in_broker(self.id), is_wanted)
            except Exception as error:
                if transport.is_outage(error):
                    raise
                self._is_on_broker = False  # The credentials do not allow it.

        try:
            broker.ask(attend)
        except Exception as error:  # The consumer reports an outage.
            self.note_trouble(error)
            return RETURN_AFTER
        return None
