"""The judge. It reads the evidence alone: no table, header, stamp or cutoff of the plugin's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from math import inf

from tools.chaos.evidence import CLEAN_UP, PREVIEW, Call, Evidence


class Violation(Enum):
    LOST = "committed, not revoked, and never ran"
    ROLLED_BACK = "ran, though rolled back"
    EARLY = "ran before its commit"
    WRONGLY_SKIPPED = "skipped, though no stop covered it"
    OUTLIVED_CUTOFF = "started after a stop that covered it"
    STARTED_IN_PAUSE = "started while its campaign was paused"
    STRANDED = "campaigns left running with nothing queued"
    DUPLICATED = "duplicates of our making, in spite of once=True"
    UNREST = "failures to drain"


class Count(Enum):
    COMMITTED = "tasks committed"
    RETRIES = "retries, and calls outside a transaction"
    STOPS = "stops and cancels"
    PAUSES = "pauses"
    FINISHED = "calls that ran to their end"
    REVOKED = "calls that a stop or a cancel revoked"
    OUR_DUPLICATES = "duplicates of our making"
    REPEATED_CLEAN_UPS = "the same of revoke_scope, which is safe to repeat and has no once=True"
    REDELIVERED = "duplicates that the broker redelivered"
    RESTARTS = "further starts after the process of the last had died"
    REFUSED_COPIES = "copies that were dropped"
    GIVEN_UP = "lost, and reported as failed"
    DROPPED = "dropped by Celery as a worker took them"
    FAILED = "ran and failed, with no retry"


@dataclass
class Verdict:
    violations: dict[Violation, list[object]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[Count] = field(default_factory=Counter)


def check(evidence: Evidence, *, once: bool) -> Verdict:
    return _Checker(evidence, once).verdict


class _Checker:
    def __init__(self, evidence: Evidence, once: bool) -> None:
        self.verdict = Verdict()
        self._evidence, self._events = evidence, evidence.events
        self._calls = {call.call: call for call in evidence.calls}
        self._stops: dict[int, list[Call]] = defaultdict(list)
        for call in evidence.calls:
            self._count(Count.RETRIES if call.committed_at is None else Count.COMMITTED)
            if call.name == CLEAN_UP and call.committed_at is not None:
                self._stops[call.campaign].append(call)
                self._count(Count.STOPS)
        self._check_starts()
        self._check_pauses()
        self._check_skips()
        self._check_duplicates(once)
        excused_campaigns = self._check_endings()
        self._report(Violation.STRANDED, sorted(evidence.unfinished - excused_campaigns))
        self._report(Violation.UNREST, evidence.unrest)

    def _check_starts(self) -> None:
        # Noted once the commit had returned, so every worker could see the stop by then.
        seen_at = {entry.call: entry.time for entry in self._events["stopped"]}
        for start in self._events["started"]:
            call = self._calls.get(start.call)
            if call is None:
                # Outside a transaction, the caller may have died before it could note the call.
                self._report(Violation.ROLLED_BACK, [start] if start.is_atomic else [])
            elif call.committed_at and start.time < call.committed_at:
                self._report(Violation.EARLY, [call])
            elif self._is_covered(call, start.taken_at, lambda stop: seen_at.get(stop.call)):
                self._report(Violation.OUTLIVED_CUTOFF, [call])

    def _check_pauses(self) -> None:
        """A pause surely holds from the return of its commit until a resume has the row's lock."""
        resumes, spans = defaultdict(list), defaultdict(list)
        for resume in self._events["resuming"]:
            resumes[resume.scope].append(resume.time)
        for pause in self._events["paused"]:
            later = [time for time in resumes[pause.scope] if time > pause.locked_at]
            spans[pause.scope].append((pause.time, min(later, default=inf)))
            self._count(Count.PAUSES)
        for start in self._events["started"]:
            its_own = (
                () if start.name in (CLEAN_UP, PREVIEW) else spans[f"campaign:{start.campaign}"]
            )
            if any(begin < start.taken_at and start.time < end for begin, end in its_own):
                self._report(Violation.STARTED_IN_PAUSE, [start])

    def _check_skips(self) -> None:
        by_task_id = {call.task_id: call for call in self._calls.values()}
        for skip in self._events["skipped"]:
            call = by_task_id.get(skip.task_id)
            if skip.cause == "guard":  # It has started.
                continue
            if skip.cause == "duplicate":
                self._count(Count.REFUSED_COPIES)
            elif call is None or not self._is_covered(call, skip.time):
                self._report(Violation.WRONGLY_SKIPPED, [call or skip])

    def _check_duplicates(self, once: bool) -> None:
        deliveries = Counter(entry.publication for entry in self._events["delivered"])
        starts: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for start in self._events["started"]:
            starts[start.call, start.name][start.origin].append(start.publication)
        last_starts = {start.pid: start for start in self._events["started"]}
        last_of_call = {start.call: start for start in self._events["started"]}
        cut_off = Counter(s.call for s in last_starts.values() if s is not last_of_call[s.call])
        for (call, name), by_origin in starts.items():
            # Each redelivery of a publication that started accounts for one more start.
            brokers = sum(
                min(len(started) - 1, sum(deliveries[one] - 1 for one in set(started)))
                for started in by_origin.values()
            )
            ours = sum(map(len, by_origin.values())) - 1 - brokers
            restarts = min(cut_off[call], ours)
            self._count(Count.RESTARTS, restarts)
            ours -= restarts
            is_apps = name != CLEAN_UP
            self._count(Count.OUR_DUPLICATES if is_apps else Count.REPEATED_CLEAN_UPS, ours)
            self._count(Count.REDELIVERED, brokers)
            if once and ours and is_apps:
                self._report(Violation.DUPLICATED, [self._calls.get(call, call)])

    def _check_endings(self) -> set[int]:
        """Returns the campaigns that lost a task through no fault of the plugin's."""
        finished = {entry.call for entry in self._events["finished"] + self._events["retried"]}
        failed = {entry.call for entry in self._events["failed"]}
        given_up = {entry.task_id for entry in self._events["given up"]}
        excused, dropped = set(), self._evidence.dropped
        for call in self._calls.values():
            if call.call in finished:
                self._count(Count.FINISHED)
            elif self._is_covered(call, inf):
                self._count(Count.REVOKED)
            elif call.call in failed or call.task_id in given_up or call.call in dropped:
                loss = Count.GIVEN_UP if call.task_id in given_up else Count.DROPPED
                self._count(Count.FAILED if call.call in failed else loss)
                if call.name not in (CLEAN_UP, PREVIEW):
                    excused.add(call.campaign)
            else:
                self._report(Violation.LOST, [call])
        return excused

    def _is_covered(
        self,
        call: Call,
        moment: float,
        time_of: Callable[[Call], float | None] = lambda stop: stop.committed_at,
    ) -> bool:
        """Whether a stop that came after the call had taken effect by that moment."""
        if call.epoch is None or call.name == CLEAN_UP:
            return False
        later = (stop for stop in self._stops[call.campaign] if stop.epoch >= call.epoch)
        return any(time is not None and time < moment for time in map(time_of, later))

    def _count(self, count: Count, number: int = 1) -> None:
        self.verdict.counts[count] += number

    def _report(self, violation: Violation, cases: Iterable[object]) -> None:
        for case in cases:
            self.verdict.violations[violation].append(case)
