"""The judge. It learns what ran from no table, header, stamp or cutoff of the plugin's."""

from collections import defaultdict
from itertools import pairwise
from math import inf

from tests.support.ledger import Entry
from tools.chaos import records
from tools.chaos.evidence import CLEAN_UP, PREVIEW, SHARED, Call, Evidence
from tools.chaos.history import History, grouped
from tools.chaos.timeline import Effect
from tools.chaos.verdict import Count, Verdict, Violation

UNSCOPED = (CLEAN_UP, PREVIEW)


def check(evidence: Evidence, *, once: bool) -> Verdict:
    return _Checker(evidence, once).verdict


class _Checker:
    def __init__(self, evidence: Evidence, once: bool) -> None:
        self.verdict = Verdict()
        self._add, self._once = self.verdict.add, once
        self._evidence, self._events = evidence, evidence.events
        self._history = History(evidence)
        self._timeline = self._history.timeline
        self._records = grouped(evidence.records or (), "id")
        for call in evidence.calls:
            self._add(Count.RETRIES if call.committed_at is None else Count.COMMITTED)
        self.verdict.counts[Count.STOPS] = sum(map(len, self._history.stops.values()))
        self._check_starts()
        self._check_pauses()
        self._check_skips()
        self._check_duplicates()
        self._check_records()
        for campaign in sorted(evidence.unfinished - self._check_endings()):
            self._add(Violation.STRANDED, campaign)
        for cause in evidence.unrest:
            self._add(Violation.UNREST, cause)

    def _check_starts(self) -> None:
        # Noted once the commit had returned, so every worker could see the stop by then.
        seen_at = {entry.call: entry.time for entry in self._events["stopped"]}
        for start in self._events["started"]:
            call = self._history.calls.get(start.call)
            if call is None:
                # Outside a transaction, the caller may have died before it could note the call.
                if start.is_atomic:
                    self._add(Violation.ROLLED_BACK, start)
            elif call.committed_at and start.time < call.committed_at:
                self._add(Violation.EARLY, call)
            elif start.is_foreign:
                self._add(Count.FOREIGN_STARTS)
            elif self._history.is_covered(call, start.taken_at, lambda s: seen_at.get(s.call)):
                self._add(Violation.OUTLIVED_CUTOFF, call)

    def _check_pauses(self) -> None:
        """A pause surely holds from the return of its commit until a resume has the row's lock."""
        resumes, spans = grouped(self._events["resuming"], "scope"), defaultdict(list)
        for pause in self._events["paused"]:
            later = [each.time for each in resumes[pause.scope] if each.time > pause.locked_at]
            spans[pause.scope].append((pause.time, min(later, default=inf)))
            self._add(Count.PAUSES)
        for start in self._events["started"]:
            if start.name in UNSCOPED or start.is_foreign:
                continue
            its_own = spans[f"campaign:{start.campaign}"]
            if any(begin < start.taken_at and start.time < end for begin, end in its_own):
                self._add(Violation.STARTED_IN_PAUSE, start)

    def _check_skips(self) -> None:
        for skip in self._events["skipped"]:
            calls = self._history.calls_of_task[skip.task_id]
            if skip.cause == "guard":  # It has started.
                continue
            if skip.cause == "duplicate":
                self._add(Count.REFUSED_COPIES)
            elif not any(self._history.is_covered(call, skip.time) for call in calls):
                self._add(Violation.WRONGLY_SKIPPED, skip)

    def _check_duplicates(self) -> None:
        for starts in self._history.starts.values():
            for earlier, later in pairwise(starts):
                self._add(self._why_again(earlier, later), later)

    def _why_again(self, earlier: Entry, later: Entry) -> Count | Violation:
        """That the broker delivered it again is no excuse."""
        timeline, ending = self._timeline, self._history.ending(earlier)
        if earlier.is_foreign or later.is_foreign or later.is_from_foreign:
            return Count.FOREIGN_DUPLICATES
        is_after_death = timeline.gone_at(earlier) <= later.time
        if earlier.acks_late and is_after_death and timeline.died_with(earlier, ending):
            return Count.RESTARTS
        if self._once and earlier.name != CLEAN_UP:  # It waits for the database, and for its disk.
            return Violation.DUPLICATED
        if earlier.name in UNSCOPED and any(
            timeline.was_database_away(each.time, each.time) for each in (earlier, later)
        ):
            return Count.UNCLAIMED
        if timeline.may_be_forgotten(earlier) and timeline.had(
            Effect.DATABASE_CRASHES, earlier.time, later.time
        ):
            return Count.FORGOTTEN
        return Violation.DUPLICATED

    def _check_records(self) -> None:
        if self._evidence.records is None:
            return
        for record in self._evidence.records:
            self._add(records.judge(record, self._history), record)
        for task_id, calls in self._history.calls_of_task.items():
            is_owed = calls and not (calls[0].is_shared or self._may_lack_row(calls[0]))
            if is_owed and not self._records[task_id]:
                self._add(Violation.WRONG_RECORD, calls[0])

    def _check_endings(self) -> set[int]:
        """Returns the campaigns that lost a task in a way that is accounted for."""
        history, excused = self._history, set()
        for call in history.calls.values():
            if (outcomes := history.outcomes(history.starts[call.call])) - {"raised"}:
                self._add(Count.FINISHED)
                continue
            if history.is_covered(call, inf):
                self._add(Count.REVOKED)
                continue
            if not outcomes and self._was_superseded(call):
                self._add(Count.SUPERSEDED)
                continue
            if outcomes:
                self._add(Count.ERRORED)
            elif any(record.state == "failed" for record in self._records[call.task_id]):
                pass  # Its reason is judged with the records.
            elif call.is_shared and self._was_lost_as_in_stock(call):
                self._add(Count.HANDED_OFF)
            elif self._may_lack_row(call) and self._was_lost_as_in_stock(call):
                self._add(Count.UNWRITTEN)
            else:
                self._add(Violation.LOST, call)
                continue
            if call.name not in UNSCOPED:
                excused.add(call.campaign)
        return excused

    def _may_lack_row(self, call: Call) -> bool:
        """Outside a transaction, the row waits out an outage, and does not wait for the disk."""
        history, timeline = self._history, self._timeline
        if call.committed_at is not None or any(
            not start.is_foreign for start in history.starts_of_task[call.task_id]
        ):
            return False
        return any(
            timeline.may_be_forgotten(sent)
            or (timeline.was_database_away(sent.time, sent.time) and timeline.died_with(sent, sent))
            for sent in history.publications[call.call]
        )

    def _was_superseded(self, call: Call) -> bool:
        """It is a retry, and the try that sent it died at once and has started again."""
        history = self._history
        return any(
            self._timeline.died_with(sent, sent)
            for sent in history.publications[call.call][:1]
            for start in history.starts_of_task[call.task_id]
            if start.time < sent.time < history.starts[start.call][-1].time
        )

    def _was_lost_as_in_stock(self, call: Call) -> bool:
        """It has no row, and a fault struck while the broker or a worker had its message."""
        history = self._history
        traces = [*history.publications[call.call], *history.deliveries[call.call]]
        if not traces or self._records[call.task_id]:
            return False
        last = max(traces, key=lambda entry: entry.time)
        if last.event == "delivered":
            until = history.turn_of(last) + records.HELD_FOR
        else:  # It has left the queue once a later one has.
            later = (
                history.deliveries[other.call][0].time
                for other in history.calls.values()
                if _route(other) == _route(call) and history.deliveries[other.call]
                if min(each.time for each in history.publications[other.call]) > last.time
            )
            until = min(later, default=inf)
        return self._timeline.had(Effect.DROPS_MESSAGES, last.time, until)


def _route(call: Call) -> str:
    """Calls with the same route go through the same queue."""
    return SHARED if call.is_shared else call.name
