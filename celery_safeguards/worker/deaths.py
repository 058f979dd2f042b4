"""Which workers are alive. One is dead only on proof, or after minutes of silence."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from celery_safeguards.db import observations, workers
from celery_safeguards.db.connections import Database
from celery_safeguards.db.workers import Record
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.relay.transport import Transport
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.timestamps import SECOND, span
from celery_safeguards.worker import census
from celery_safeguards.worker.presence import FileLock, Presence, name_in_broker

#: This many workers look often. The others look seldom, in case those die together.
WATCHERS = 3
LOOK_EVERY, LOOK_SELDOM = 0.4, 5
#: Seconds for which a closed session and a closed connection must both stay so.
CLOSED_FOR = 1.1
#: Seconds with no beat: with a closed connection where sessions prove nothing, and with no proof.
SILENT_IF_CLOSED, SILENT = 40, 300
#: Seconds after an outage, or of a watch that has just begun, in which others may be coming back.
CALM_FOR = 15
#: Seconds for which the broker is not asked again about a worker that it has.
ASK_AGAIN_AFTER = 5


class Watch:
    def __init__(
        self,
        app: App,
        presence: Presence,
        environment: Environment,
        publisher: Publisher,
        on_death: Callable[[], None],
    ) -> None:
        self._app, self._presence, self._environment = app, presence, environment
        self._publisher, self._on_death = publisher, on_death
        self._database = Database(background=True)
        self._began_at = monotonic()
        self._closed_since: dict[int, float] = {}
        self._seen_alive_at: dict[int, float] = {}
        #: This environment's, as last read.
        self.records: Sequence[Record] = ()
        #: This process's place among the live ones. The first does what only one need do.
        self.rank = WATCHERS

    def step(self) -> float:
        try:
            now, records = self.read()
            dead = self._find_dead(now, [each for each in records if each.died_at is None])
        except Exception as error:
            self._presence.note_trouble(error)
            self._closed_since.clear()
            raise
        for record in dead:
            if self._database.run(workers.declare_dead, record):
                FileLock(record.id).remove()
                log.logger.warning("Worker %s has died.", record.hostname or record.id)
        if dead:
            now, records = self.read()
        fresh = now - span(workers.STALE_AFTER)
        earlier = [each for each in records if each.id < self._presence.id]
        self.rank = sum(_does_its_share(each, fresh) for each in earlier)
        is_news = _deaths(records) - _deaths(self.records)
        self.records = records
        if is_news:
            self._on_death()
        return LOOK_EVERY if self.rank < WATCHERS or self._closed_since else LOOK_SELDOM

    def read(self) -> tuple[int, list[Record]]:
        now, records = self._database.run(workers.read, self._environment.namespace)
        origins = {record.origin for record in records}
        ours = {origin for origin in origins if self._environment.owns(self._database, origin)}
        return now, [record for record in records if record.origin in ours]

    def _find_dead(self, now: int, records: Sequence[Record]) -> list[Record]:
        others = [record for record in records if record.id != self._presence.id]
        is_running = {record.id: FileLock(record.id).is_taken() for record in others}
        dead = [record for record in others if is_running[record.id] is False]
        unsure = [record for record in others if is_running[record.id] is not False]
        if monotonic() - self._presence.troubled_at < CALM_FOR:
            self._closed_since.clear()
            return dead
        remote = [
            each for each in unsure if is_running[each.id] is None and each.facts.is_on_broker
        ]
        return dead + self._closed(now, remote) + self._silent(now, unsure)

    def _closed(self, now: int, records: Sequence[Record]) -> list[Record]:
        """Those that have left both the database and the broker, and have not come back."""
        locking = [record.id for record in records if record.facts.has_session]
        unlocked = self._database.run(workers.without_session, locking) if locking else set()
        closed = [
            record
            for record in records
            if (record.id in unlocked or not record.facts.has_session)
            and self._has_left_database(record, now)
            and self._has_left_broker(record)
        ]
        self._closed_since = {r.id: self._closed_since.get(r.id, monotonic()) for r in closed}
        # A session is replaced now and then, and a slow login leaves a gap.
        enough = CLOSED_FOR + 2 * self._database.connect_time
        return [each for each in closed if monotonic() - self._closed_since[each.id] >= enough]

    def _has_left_database(self, record: Record, now: int) -> bool:
        if not record.facts.has_session and now - record.seen_at < span(SILENT_IF_CLOSED):
            return False
        restarted_at = self._database.run(observations.restarted_at)
        if record.seen_at > restarted_at:
            return True
        return now - restarted_at >= span(SILENT_IF_CLOSED)  # The restart closed its session.

    def _has_left_broker(self, record: Record) -> bool:
        if self._was_just_seen(record):
            return False
        if self._publisher.ask(partial(_is_attended, record)):
            self._seen_alive_at[record.id] = monotonic()
            return False
        return True

    def _was_just_seen(self, record: Record) -> bool:
        since = monotonic() - ASK_AGAIN_AFTER
        self._seen_alive_at = {w: at for w, at in self._seen_alive_at.items() if at > since}
        return record.id in self._seen_alive_at

    def _silent(self, now: int, records: Sequence[Record]) -> list[Record]:
        """Those that have long given no beat, and do not answer through the broker either."""
        silent = [each for each in records if (now - each.seen_at) / SECOND >= SILENT]
        silent = [each for each in silent if not self._was_just_seen(each)]
        if not silent or monotonic() - self._began_at < CALM_FOR:
            return []
        if now - self._database.run(observations.restarted_at) < span(SILENT):
            return []
        hostnames = [each.hostname for each in silent if each.hostname]
        alive = census.holdings(self._app, hostnames, ()) if census.can_ask(self._app) else {}
        self._seen_alive_at.update(dict.fromkeys(alive, monotonic()))
        return [each for each in silent if each.id not in alive]


def _is_attended(record: Record, transport: Transport) -> bool:
    return not transport.shows_presence or transport.is_attended(name_in_broker(record.id))


def _does_its_share(record: Record, fresh: int) -> bool:
    facts = record.facts
    is_at_work = bool(record.hostname) and not (facts.is_stopping or facts.is_reconnecting)
    return is_at_work and record.died_at is None and record.seen_at > fresh


def _deaths(records: Sequence[Record]) -> set[tuple[int, int]]:
    return {(record.id, record.died_at) for record in records if record.died_at}
