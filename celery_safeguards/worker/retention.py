"""Pruning one database's ended rows and old history, a small batch at a time."""

from collections.abc import Sequence
from math import ceil
from time import monotonic

from django.db.models import Count, Q, QuerySet, Sum

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import history, observations, rows, schema, sql, starts, workers
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Holder, State
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import StoredMessage
from celery_safeguards.utils.timestamps import span
from celery_safeguards.worker.deaths import Watch

#: The caps on ended rows, and on the bytes of the messages that they keep.
MAX_ROWS = 1_000_000
MAX_BYTES = 2**30
KEEP_ERRORED_FOR = 7 * 24 * 3600
PRUNE_EVERY, COUNT_EVERY = 5, 60
#: Queries a second, while there is little to prune in each of many queues.
MAX_IDLE_RATE = 5
#: Under the caps, in the order in which they go.
TIERS = ((State.SUCCEEDED, State.PASSED, State.REVOKED), (State.ERRORED,))


class Retention:
    def __init__(self, alias: str, namespace: str, watch: Watch) -> None:
        self._database, self._namespace = Database(alias, background=True), namespace
        self._watch, self._next_count = watch, 0.0
        #: By state, the instant up to which rows go for the caps.
        self._capped: dict[str, int] = {}

    def step(self) -> float:
        run = self._database.run
        if self._watch.rank > 0 or not run(schema.is_ready):
            return 1
        run(observations.restarted_at)
        now, keep_for, has_more = self._database.clock(), conf.settings().keep_for, False
        queries = 0
        for state in State.ENDED:
            kept = max(keep_for, KEEP_ERRORED_FOR) if state == State.ERRORED else keep_for
            until = max(now - span(kept), self._capped.get(state, 0))
            for queue in run(rows.queues_with, self._namespace, state):
                has_more |= run(self._prune, state, queue, until, now) == sql.BATCH_ROWS
                queries += 2
        if has_more:
            return 0
        if monotonic() < self._next_count:
            return min(max(PRUNE_EVERY, queries / MAX_IDLE_RATE), COUNT_EVERY)
        if self._database.alias == conf.settings().database and run(self._prune_history, now):
            return 0
        run(observations.forget_faults)
        run(observations.known_since)
        run(workers.forget_dead)
        self._capped = run(self._over_caps, now)
        self._next_count = monotonic() + COUNT_EVERY
        return 0 if self._capped else PRUNE_EVERY

    def _prunable(
        self, connection: Connection, states: Sequence[str], now: int
    ) -> QuerySet[StoredMessage]:
        remembered = now - span(starts.REMEMBERED_FOR.total_seconds())
        return StoredMessage.objects.using(connection.alias).filter(
            Q(once=False) | Q(ended_at__lt=remembered), namespace=self._namespace, state__in=states
        )

    def _prune(self, connection: Connection, state: str, queue: str, until: int, now: int) -> int:
        old = self._prunable(connection, [state], now).filter(
            worker=Holder.NOBODY, queue=queue, aged_from__lte=until
        )
        ids = list(old.order_by("aged_from").values_list("id", flat=True)[: sql.BATCH_ROWS])
        return len(ids) and lifecycle.delete_ended(connection, ids)

    def _prune_history(self, connection: Connection, now: int) -> bool:
        """True if there may be more."""
        return sql.BATCH_ROWS in [
            history.prune(connection, self._namespace, action, now - span(seconds))
            for action, seconds in history.KEPT_FOR.items()
        ]

    def _over_caps(self, connection: Connection, now: int) -> dict[str, int]:
        by_state = self._prunable(connection, State.ENDED, now).values_list("state")
        totals = {s: (n, size) for s, n, size in by_state.annotate(Count("id"), Sum("size"))}
        extra_rows = sum(count for count, _ in totals.values()) - MAX_ROWS
        extra_bytes = sum(size for _, size in totals.values()) - MAX_BYTES
        capped: dict[str, int] = {}
        for tier in TIERS:
            count, size = (sum(totals.get(state, (0, 0))[i] for state in tier) for i in range(2))
            if count and extra_rows > 0:
                capped |= dict.fromkeys(
                    tier, self._nth_oldest(connection, tier, min(extra_rows, count), now)
                )
            # Of a tier, only the last state keeps messages. The next count mends a poor guess.
            if size and extra_bytes > 0:
                share = ceil(totals[tier[-1]][0] * min(extra_bytes / size, 1))
                until = self._nth_oldest(connection, tier[-1:], share, now)
                capped[tier[-1]] = max(capped.get(tier[-1], 0), until)
            extra_rows, extra_bytes = extra_rows - count, extra_bytes - size
        return capped

    def _nth_oldest(self, connection: Connection, states: Sequence[str], n: int, now: int) -> int:
        times = self._prunable(connection, states, now).values_list("aged_from", flat=True)
        return next(iter(times.order_by("aged_from")[n - 1 : n]), 0) or 0
