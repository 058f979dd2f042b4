"""The evidence, by call."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from math import inf
from operator import attrgetter
from typing import Any

from tests.support.ledger import Entry
from tools.chaos.evidence import CLEAN_UP, Call, Evidence
from tools.chaos.timeline import Timeline


def grouped(items: Iterable[Any], attribute: str) -> dict[Any, list[Any]]:
    groups = defaultdict(list)
    for item in items:
        groups[getattr(item, attribute)].append(item)
    return groups


class History:
    def __init__(self, evidence: Evidence) -> None:
        events = evidence.events
        self.timeline = Timeline(evidence)
        self.calls = {call.call: call for call in evidence.calls}
        self.calls_of_task = grouped(evidence.calls, "task_id")
        self.starts = grouped(events["started"], "call")
        self.starts_of_task = grouped(events["started"], "task_id")
        self._starts_of_life = grouped(events["started"], "life")
        self.publications = grouped(events["published"], "call")
        self.deliveries = grouped(events["delivered"], "call")
        self._endings = {ending.run: ending for ending in events["ended"]}
        stops = (call for call in evidence.calls if call.name == CLEAN_UP and call.committed_at)
        self.stops = grouped(stops, "campaign")

    def ending(self, start: Entry) -> Entry | None:
        return self._endings.get(start.run)

    def turn_of(self, delivery: Entry) -> float:
        """When its worker started the last of the messages that it had received before."""
        turn = delivery.time
        for start in self._starts_of_life[delivery.life]:
            its_own = (each.time for each in self.deliveries[start.call] if each.time <= start.time)
            if max(its_own, default=inf) < delivery.time:
                turn = max(turn, start.time)
        return turn

    def outcomes(self, starts: Iterable[Entry]) -> set[str]:
        """Of "returned", "skipped", "retried" and "raised"."""
        return {ending.outcome for ending in map(self.ending, starts) if ending}

    def is_covered(
        self,
        call: Call,
        moment: float,
        time_of: Callable[[Call], float | None] = attrgetter("committed_at"),
    ) -> bool:
        """Whether a stop that came after the call had taken effect by that moment."""
        if call.epoch is None or call.name == CLEAN_UP:
            return False
        later = (stop for stop in self.stops[call.campaign] if stop.epoch >= call.epoch)
        return any(time is not None and time < moment for time in map(time_of, later))
