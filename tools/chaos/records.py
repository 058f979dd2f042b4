"""Judging what the plugin says of each task, by the evidence."""

from math import inf

from tests.support.ledger import Entry
from tools.chaos.evidence import PREVIEW, Record
from tools.chaos.history import History
from tools.chaos.timeline import RECONNECTS_WITHIN, Effect
from tools.chaos.verdict import Count, Violation

MAX_RESTARTS = 3
#: Seconds for which a worker may keep a message before it takes it up, as for a retry's countdown.
HELD_FOR = 10
#: Seconds from the note of a kill to the kill itself, on a busy machine.
KILL_TAKES = 0.5


def judge(record: Record, history: History) -> Count | Violation:
    calls, starts = history.calls_of_task[record.id], history.starts_of_task[record.id]
    # Outside a transaction, the caller may have died before it could note the call.
    known = [*calls, *(start for start in starts if not start.is_atomic)]
    if not known or record.task.rpartition(".")[2] != known[0].name:
        return Violation.WRONG_RECORD
    if record.state == "failed":
        return _judge_failure(record, history)
    here = history.outcomes(start for start in starts if start.worker == record.worker)
    if record.state == "revoked":
        # What returned is not revoked, unless it was to start again.
        stands = any(_stands(start, history) for start in starts)
        is_covered = any(history.is_covered(call, inf) for call in calls)
        agrees = "skipped" in here or (is_covered and not stands)
    else:
        agrees = {"succeeded": "returned", "errored": "raised"}.get(record.state) in here
    return Count.RECORDS if agrees else Violation.WRONG_RECORD


def _stands(start: Entry, history: History) -> bool:
    ending, timeline = history.ending(start), history.timeline
    if start.is_foreign or ending is None or ending.outcome != "returned":
        return False
    return not (timeline.died_with(start, ending) or timeline.may_be_forgotten(ending))


def _judge_failure(record: Record, history: History) -> Count | Violation:
    """Nobody purges a queue here, and every task has a worker. So only these can be true."""
    timeline, calls = history.timeline, history.calls_of_task[record.id]
    starts = history.starts_of_task[record.id]
    # An earlier try that ended in a retry is no part of it.
    waiting = [c for c in calls if "retried" not in history.outcomes(history.starts[c.call])]
    last = starts[-1] if starts else None
    ending = last and history.ending(last)
    deliveries = [each for call in waiting for each in history.deliveries[call.call]]
    has_retried = (
        ending and ending.outcome == "retried" and any(c.call != last.call for c in waiting)
    )
    # No worker had a retry that was never delivered, so such a death can only be this try's.
    if has_retried and (deliveries or "its outcome is unknown" not in record.reason):
        last = ending = None
    if last:
        has_died = timeline.died_with(last, ending)
    else:  # Between its claim and its first line.
        has_died = any(_went_with(each, record, history) for each in deliveries)

    sent = [each for call in calls for each in history.publications[call.call]]
    since = min((each.time for each in sent), default=inf)
    if "while the database was away" in record.reason:
        is_true = last and has_died and timeline.was_database_away(last.time, last.time)
        return Count.FAILED_IN_OUTAGE if is_true else Violation.FALSE_ALARM
    if "may have run" in record.reason:
        # A failover dates from when a worker first reaches the other server.
        if not timeline.had(Effect.DATABASE_RESTARTS, since - RECONNECTS_WITHIN, inf):
            return Violation.FALSE_ALARM
        if not ending:
            return Count.FAILED_IN_DOUBT
        if timeline.may_be_forgotten(ending):
            return Count.FAILED_FORGOTTEN
    elif "its outcome is unknown" in record.reason:
        if not record.task.endswith(PREVIEW):  # Any other has acks_late, and starts again.
            return Violation.FALSE_ALARM
    elif "MAX_RESTARTS" in record.reason:
        if sum(_went_with(each, None, history) for each in deliveries) <= MAX_RESTARTS:
            return Violation.FALSE_ALARM
    else:
        return Violation.FALSE_ALARM
    if not has_died:
        return Violation.FALSE_ALARM
    return Count.FAILED_UNRECORDED if ending else Count.FAILED_BY_DEATH


def _went_with(delivery: Entry, record: Record | None, history: History) -> bool:
    """Whether the worker that received it, or one of its pool, ended soon afterwards."""
    timeline = history.timeline
    if record and delivery.worker != record.worker:
        return False
    return any(
        delivery.time - KILL_TAKES <= time < inf
        and timeline.is_soon_after(delivery, time, HELD_FOR)
        for time in (timeline.gone_at(delivery), *timeline.pool_deaths(delivery.life))
    )
