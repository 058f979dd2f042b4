"""When each fault held, and when each process ended, as the run itself noted."""

from collections import defaultdict
from enum import Enum
from math import inf

from tests.support.ledger import Entry
from tools.chaos.evidence import Evidence

#: Seconds within which a worker records an ending, if nothing keeps it from the database.
RECORDS_WITHIN = 1
#: Seconds after an outage until a worker has tried again, and has a connection.
RECONNECTS_WITHIN = 2
#: Seconds for which PostgreSQL may keep in memory a commit that does not wait for the disk.
UNSYNCED_FOR = 1


class Effect(str, Enum):
    DATABASE_AWAY = "the database is away"
    DATABASE_RESTARTS = "the database restarts, or another takes over"
    DATABASE_CRASHES = "the database loses what it has not written"
    BROKER_AWAY = "the broker is away"
    DROPS_MESSAGES = "stock Celery can lose a message"
    FREEZES = "a worker is frozen"


class Timeline:
    def __init__(self, evidence: Evidence) -> None:
        self._faults: dict[Effect, list[Entry]] = defaultdict(list)
        for fault in evidence.events["mended"]:
            for effect in fault.effects:
                self._faults[Effect(effect)].append(fault)
        self._ends = {(end.life, end.process): end.time for end in evidence.events["gone"]}

    def had(self, effect: Effect, since: float, until: float) -> bool:
        return any(each.began <= until and since <= each.time for each in self._faults[effect])

    def gone_at(self, entry: Entry) -> float:
        """When the process that wrote this ended, alone or with its worker."""
        return min(self._ends.get((entry.life, pid), inf) for pid in (None, entry.pid))

    def pool_deaths(self, life: str) -> list[float]:
        return [time for (its, pid), time in self._ends.items() if its == life and pid]

    def was_database_away(self, since: float, until: float) -> bool:
        return self.had(Effect.DATABASE_AWAY, since - RECONNECTS_WITHIN, until)

    def may_be_forgotten(self, written: Entry) -> bool:
        """Whether the database crashed just after what goes with this entry was written."""
        return any(
            written.time <= crash.time and self.is_soon_after(written, crash.began, UNSYNCED_FOR)
            for crash in self._faults[Effect.DATABASE_CRASHES]
        )

    def died_with(self, start: Entry, ending: Entry | None) -> bool:
        """Whether its process ended in the body, or before it could record the end."""
        gone_at = self.gone_at(start)
        return gone_at < inf and (ending is None or self.is_soon_after(ending, gone_at))

    def is_soon_after(self, entry: Entry, until: float, more: float = 0) -> bool:
        """Not counting the time for which its worker was frozen, or lacked either server.

        A worker reads its pool's results only while it has the broker.
        """
        frozen = [each for each in self._faults[Effect.FREEZES] if each.life == entry.life]
        free, moment = 0.0, entry.time
        away = self._faults[Effect.DATABASE_AWAY] + self._faults[Effect.BROKER_AWAY]
        for fault in sorted(frozen + away, key=lambda each: each.began):
            if fault.began < until:
                free += max(fault.began - moment, 0)
                moment = max(moment, fault.time + RECONNECTS_WITHIN)
        return free + max(until - moment, 0) < RECORDS_WITHIN + more
