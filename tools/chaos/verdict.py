"""What the checker can find."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import Enum


class Violation(Enum):
    LOST = "committed, not revoked, never ran to its end, and not reported"
    ROLLED_BACK = "ran, though rolled back"
    EARLY = "ran before its commit"
    WRONGLY_SKIPPED = "skipped, though no stop covered it"
    OUTLIVED_CUTOFF = "started after a stop that covered it"
    STARTED_IN_PAUSE = "started while its campaign was paused"
    STRANDED = "campaigns left running with nothing queued"
    DUPLICATED = "started again, under no rule"
    FALSE_ALARM = "failed, for a reason that is not true"
    WRONG_RECORD = "records that the evidence contradicts, or that are missing"
    UNREST = "failures to drain"


class Count(Enum):
    COMMITTED = "tasks committed"
    RETRIES = "retries, and calls outside a transaction"
    STOPS = "stops and cancels"
    PAUSES = "pauses"
    FINISHED = "calls that ran to their end"
    ERRORED = "calls that ran and raised, with no retry"
    REVOKED = "calls that a stop or a cancel revoked"
    RECORDS = "records that agree with the evidence"
    FAILED_BY_DEATH = "failed: its process died with it"
    FAILED_UNRECORDED = "failed: it had just ended, and its process died before recording that"
    FAILED_IN_OUTAGE = "failed: it started while the database was away, and its process died"
    FAILED_IN_DOUBT = "failed: it was lost, and the database had restarted since its call"
    FAILED_FORGOTTEN = "failed: it had just ended, and a crash of the database undid the record"
    UNWRITTEN = "outside a transaction: a database fault kept it from its row, and another lost it"
    SUPERSEDED = "retries that were lost with the try that sent them, which started again"
    RESTARTS = "further starts: acks_late, and its process died"
    UNCLAIMED = "further starts: it has no scope, and started while the database was away"
    FORGOTTEN = "further starts: a crash of the database undid its claim"
    REFUSED_COPIES = "copies that were dropped"
    FOREIGN_STARTS = "shared queue: starts on the stock worker or that of release 0.1"
    FOREIGN_DUPLICATES = "shared queue: further starts where one of those took part"
    HANDED_OFF = "shared queue: handed off, and lost to a fault as in stock Celery"


@dataclass
class Verdict:
    violations: dict[Violation, list[object]] = field(default_factory=lambda: defaultdict(list))
    counts: Counter[Count] = field(default_factory=Counter)

    def add(self, finding: Count | Violation, case: object = None) -> None:
        if isinstance(finding, Count):
            self.counts[finding] += 1
        else:
            self.violations[finding].append(case)
