"""Sweeping one database's waiting, held and parked rows."""

from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import RawRow, State, random_id
from celery_safeguards.relay.outbox import LEASE
from celery_safeguards.revocation.sweep import scan
from celery_safeguards.revocation.sweep.ending import Ending
from celery_safeguards.revocation.sweep.victims import Judge, Victim


class _Outlasted(Exception):
    """A relay has taken some of the rows."""


def sweep_rows(database: Database, judge: Judge, ending: Ending) -> None:
    namespace, after = conf.namespace(judge.app), -1
    while page := database.run(scan.page, namespace, after):
        after = page[-1][0]
        suspects = [(row, size) for row, size, *facts in page if judge.suspects_row(*facts)]
        for batch in sql.batches(suspects):
            if victims := _victims(database.run(scan.peek, batch), judge):
                _Claim(database).end([victim.place for victim in victims], judge, ending)


def _victims(rows: Sequence[RawRow], judge: Judge) -> list[Victim]:
    victims = []
    for raw in rows:
        with suppress(Exception):  # The relay reports a row that cannot be read.
            if raw.state != State.FAILED and (victim := judge.verdict(raw.read().message, raw.id)):
                # A row that was never sent has no copy yet. This one is the same after a crash.
                victim.header.copy = raw.id
                victims.append(victim)
    return victims


class _Claim:
    """If this process dies, the lease ends, a relay sends the rows, and workers skip them."""

    def __init__(self, database: Database) -> None:
        self._database, self._owner = database, random_id()
        self._left: set[int] = set()
        self._renewed_at = monotonic()

    def end(self, ids: Sequence[int], judge: Judge, ending: Ending) -> None:
        claimed = self._database.run(lifecycle.claim, ids, self._owner, LEASE)
        self._left = {raw.id for raw in claimed}
        with suppress(_Outlasted):
            ending.end(_victims(claimed, judge), self._delete)
        if self._left:
            self._database.run(lifecycle.give_back, list(self._left), self._owner)

    def _delete(self, row: int) -> None:
        self._database.run(lifecycle.delete, [row])
        self._left.remove(row)
        if self._left and monotonic() - self._renewed_at > LEASE / 3:
            self._renewed_at = monotonic()
            owned = self._database.run(lifecycle.renew, list(self._left), self._owner, LEASE)
            if owned != self._left:
                raise _Outlasted
