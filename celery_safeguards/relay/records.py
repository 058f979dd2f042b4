"""What a caller writes once the broker has its messages.

It waits for a new row, which could be a task's only trace. The rest goes in batches, and may be
lost with its process. A relay then sends a copy, or a worker writes the row.
"""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from math import inf
from time import monotonic

from django.db import connections

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import schema, sql, transactions
from celery_safeguards.db.connections import BANS_ON_QUERIES, CALL_TIMEOUT, Database
from celery_safeguards.db.rows import Row
from celery_safeguards.db.sql import Connection
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils import log, threads
from celery_safeguards.utils.calls import raise_if_interrupt
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import describe, printable
from celery_safeguards.utils.threads import Job, PerProcess
from celery_safeguards.utils.timestamps import SECOND, span

GATHER_FOR = 0.1
#: While the database is away: the seconds between tries, and for how long and how much is kept.
TRY_AGAIN_AFTER = 1
MAX_WAIT = 60
MAX_BYTES = 32 * 2**20
#: Seconds after which a revoked id is written again, as its sender may have been late with its row.
#: Much later, that could undo a replay.
REPEAT_REVOKED_AFTER, REPEAT_REVOKED_WITHIN = 0.5, 2


class Records:
    """For one database. An entry stays until it is written, and writing it twice does no harm."""

    def __init__(self, alias: str) -> None:
        self._alias, self._name = alias, connections[alias].settings_dict["NAME"]
        #: By row: its owner or its content, and when it was sent.
        self._sent: dict[int, tuple[int, float]] = {}
        self._rows: dict[int, tuple[tuple[App, Row], float]] = {}
        #: By namespace and task id: when it was revoked through Celery.
        self._revoked: dict[tuple[str, str], float] = {}
        #: The same, once it has been written.
        self._to_repeat: deque[tuple[tuple[str, str], float]] = deque()
        self._bytes, self._written_at, self._last_created = 0, -inf, 0
        self._has_thread, self._is_failing = threading.Lock(), False

    def add_sent(self, owners: Mapping[int, int], database: Database) -> None:
        """Rows of a commit. One caller in a while writes, as that needs no further connection."""
        now = monotonic()
        self._sent.update((row_id, (owner, now)) for row_id, owner in owners.items())
        try:
            if self._is_turn() or database.is_in_pool_process:  # A thread would need a second.
                database.run(self._write_sent)
        finally:
            self._write_later()

    def add_rows(self, app: App, sent: Sequence[Row]) -> None:
        """Messages that were sent with no row."""
        now, rows = monotonic(), [Row.of_sent(row.message, envelope=row.envelope) for row in sent]

        def write(connection: Connection) -> None:
            if schema.is_ready(connection):  # An error would cost each call a login.
                for row in rows:
                    row.age = monotonic() - now
                Environment(app).record_sent(connection, rows)

        is_written = False
        try:
            database = Database(
                self._alias, timeout=CALL_TIMEOUT, outlives_rollback=True, apart=True
            )
            is_written = self._may_wait_for(rows) and self._run(database, write)
        finally:  # Also after a signal's exception.
            if not is_written:
                self._keep(app, rows, now)

    def _keep(self, app: App, rows: Sequence[Row], sent_at: float) -> None:
        if not self._rows:
            self._bytes = 0
        for row in rows:
            if self._has_room():
                self._bytes += row.size
                self._rows[row.id] = (app, row), sent_at
        self._write_later()

    def _may_wait_for(self, rows: Sequence[Row]) -> bool:
        # A wait would more often store RETRY over the next try's state. This try's row covers it.
        if all(row.message.header.follows for row in rows):
            return False
        # On SQLite, our write and the caller's transaction would lock each other out.
        is_locking = connections[self._alias].vendor == "sqlite" and transactions.open_connections()
        return not (is_locking or (self._is_failing and self._has_work))

    def _has_room(self) -> bool:
        is_full = self._bytes >= MAX_BYTES
        if is_full and not (self._is_failing or transactions.holder_of_write_lock(self._alias)):
            self.flush()
        if is_full := self._bytes >= MAX_BYTES:
            template = "Too many tasks wait for the database. Some get no row until they arrive."
            log.once(logging.ERROR, "too many records", template)
        return not is_full

    def add_revoked(self, namespace: str, task_ids: Sequence[str]) -> None:
        self._revoked.update(((namespace, printable(each)), monotonic()) for each in task_ids)
        try:
            if not transactions.holder_of_write_lock(self._alias):
                self.flush()
        finally:
            self._write_later()

    @property
    def _has_work(self) -> bool:
        return bool(self._sent or self._rows or self._revoked or self._to_repeat)

    def _is_turn(self) -> bool:
        if is_turn := monotonic() - self._written_at > GATHER_FOR / 2:
            self._written_at = monotonic()
        return is_turn

    def flush(self, timeout: float | None = CALL_TIMEOUT, *, for_task: bool = False) -> bool:
        """False if the database is away."""
        # After a test run, the alias leads to the real database again.
        if connections[self._alias].settings_dict["NAME"] != self._name:
            self._drop(before=inf)
        if not self._has_work:
            return True
        database = Database(self._alias, timeout=timeout, outlives_rollback=True, for_task=for_task)
        return self._run(database, self._write)

    def _run(self, database: Database, write: Callable[[Connection], None]) -> bool:
        try:
            database.run(write)
        except (schema.NotMigrated, *BANS_ON_QUERIES) as error:
            raise_if_interrupt(error)
            self._drop(before=inf)
        except Exception as error:
            raise_if_interrupt(error)
            template = "Cannot record sent or revoked tasks (%s). Meanwhile only the broker knows."
            log.once(logging.WARNING, "records", template, describe(error))
            self._drop(before=monotonic() - MAX_WAIT)
            self._is_failing = True
            return False
        self._is_failing = False
        return True

    def _write_later(self) -> None:
        self._name = connections[self._alias].settings_dict["NAME"]
        if not threads.are_available():
            self.flush()
        elif self._has_work and not self._has_thread.locked():
            writing = Job(self._write_until_none_is_left).start()
            Job(lambda: _delay_exit(writing)).start(delays_exit=True)

    def _write_until_none_is_left(self) -> None:
        # Taken here, since in the caller a signal's exception could leave it locked for ever.
        while self._has_work and self._has_thread.acquire(blocking=False):
            try:
                time.sleep(GATHER_FOR)
                while not self.flush(timeout=None):
                    time.sleep(TRY_AGAIN_AFTER)
            finally:
                self._has_thread.release()

    def _write(self, connection: Connection) -> None:
        self._write_sent(connection)
        # After a long task, the row that a worker wrote may have been pruned already.
        self._drop(before=monotonic() - max(conf.settings().keep_for, MAX_WAIT))
        self.write_rows(connection, self._rows.copy().values())
        self._write_revoked(connection)

    def write_rows(
        self, connection: Connection, entries: Iterable[tuple[tuple[App, Row], float]]
    ) -> None:
        """Each is given with when it was sent, on the monotonic clock."""
        for batch in sql.batches((entry, entry[0][1].size) for entry in entries):
            by_app, now, clock = defaultdict(list), monotonic(), sql.clock(connection)
            for (app, row), sent_at in batch:
                row.age = now - sent_at
                row.created_at = self._in_order(clock - span(row.age))
                by_app[app].append(row)
            for app, rows in by_app.items():
                Environment(app).store(connection, rows)
                self._bytes -= sum(row.size for row in rows if self._rows.pop(row.id, None))

    def next_tries(self, token: int | None) -> list[tuple[Row, float]]:
        """The unwritten rows that follow this try, each with when it was sent."""
        entries = self._rows.copy().values()
        return [(row, at) for (_, row), at in entries if row.message.header.follows == token]

    def _in_order(self, instant: int) -> int:
        """A slow answer from the clock must not date one batch after the next."""
        is_just_behind = 0 <= self._last_created - instant < SECOND
        self._last_created = self._last_created + 1 if is_just_behind else instant
        return self._last_created

    def _write_revoked(self, connection: Connection) -> None:
        now, again = monotonic(), []
        with suppress(IndexError):
            while now - self._to_repeat[0][1] > REPEAT_REVOKED_AFTER:
                key, revoked_at = self._to_repeat.popleft()
                again += [key] * (now - revoked_at < REPEAT_REVOKED_WITHIN)
        new = self._revoked.copy()
        keys = [*new, *again]
        for namespace in {namespace for namespace, _ in keys}:
            for task_ids in sql.chunks(task_id for its, task_id in keys if its == namespace):
                lifecycle.revoke_ids(connection, namespace, task_ids)
        for key, revoked_at in new.items():
            self._to_repeat.append((key, revoked_at))
            self._revoked.pop(key, None)

    def _write_sent(self, connection: Connection) -> None:
        for batch in sql.chunks(self._sent.copy().items()):
            age = monotonic() - batch[0][1][1]
            lifecycle.sent(connection, {row_id: owner for row_id, (owner, _) in batch}, age)
            for row_id, _ in batch:
                self._sent.pop(row_id, None)

    def _drop(self, before: float) -> None:
        for entries in (self._sent, self._rows):
            for row_id, (_, sent_at) in entries.copy().items():
                if sent_at < before:
                    entries.pop(row_id, None)
        for key, revoked_at in self._revoked.copy().items():
            if revoked_at < before:
                self._revoked.pop(key, None)
        with suppress(IndexError):
            while self._to_repeat[0][1] < before:
                self._to_repeat.popleft()
        self._bytes = sum(row.size for (_, row), _ in self._rows.copy().values())


def _delay_exit(writing: Job[None]) -> None:
    """Python waits for this thread before it exits, and not for one that a database may hang."""
    while threads.are_available():
        if writing.wait(GATHER_FOR):
            return
    writing.wait(CALL_TIMEOUT)


of: PerProcess[Records] = PerProcess(Records)


def flush_all() -> None:
    for records in of.all():
        records.flush(for_task=True)
