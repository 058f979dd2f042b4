"""Cutoffs from before the database's clock was set back."""

import logging
from time import monotonic

from celery_safeguards.db import revocations, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils import log
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.timestamps import span

CHECK_EVERY = 10
#: Seconds before its start at which a worker takes the clock to have been right.
ASSUMED_RIGHT_AGO = 3600


class ClockCheck:
    """Moves such a cutoff back before the clock reaches it, and it would cover newer tasks."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self._was_right_at = monotonic() - ASSUMED_RIGHT_AGO
        self._next_check = 0.0

    def run_if_due(self) -> None:
        if monotonic() >= self._next_check:
            Database(background=True).run(self._check)
            self._next_check = monotonic() + CHECK_EVERY

    def _check(self, connection: Connection) -> None:
        if not (found := revocations.ahead_of_clock(connection, self._namespace)):
            self._was_right_at = monotonic()
            return
        template = "The database's clock was set back. Revoke again: %s."
        log.once(logging.ERROR, "clock set back", template, printable(repr([*dict(found)]), 1000))
        now = sql.clock(connection)
        before_step = now - span(monotonic() - self._was_right_at)
        for scope, ahead in found:
            if ahead - now < span(3 * CHECK_EVERY):
                revocations.set_back(connection, self._namespace, scope, ahead, before_step)
