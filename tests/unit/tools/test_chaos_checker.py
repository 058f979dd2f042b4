"""Each kind of violation is found, and what only looks like one is not."""

from itertools import count

import pytest

from tests.support.ledger import Entry
from tools.chaos.checker import check
from tools.chaos.evidence import CLEAN_UP, PREVIEW, Call, Evidence, Record
from tools.chaos.timeline import Effect
from tools.chaos.verdict import Count, Violation

BEFORE = Call("send", "id", "send_message", 1, epoch=0, is_shared=False, committed_at=10)
AFTER = BEFORE._replace(epoch=1)
SHARED = AFTER._replace(is_shared=True)
#: It has no scope, and no acks_late.
UNSCOPED = BEFORE._replace(name=PREVIEW, epoch=None)
OUTSIDE = UNSCOPED._replace(committed_at=None)
RETRY = AFTER._replace(call="retry", committed_at=None)

AWAY = [Effect.DATABASE_AWAY]
RESTART = [*AWAY, Effect.DATABASE_RESTARTS]
CRASH = [*RESTART, Effect.DATABASE_CRASHES]
DROPS = [Effect.DROPS_MESSAGES]

UNKNOWN = "its worker, w, died, so its outcome is unknown"
IN_DOUBT = "the database has restarted or been restored since it was sent, so it may have run"
IN_OUTAGE = "that worker took it while the database was away, so it may have run"
TOO_OFTEN = "its pool process died, and it has had all 3 of its MAX_RESTARTS"

_runs = count()


def entry(event, time, life="first", **fields):
    return Entry(event=event, time=time, life=life, **{"pid": 1, "call": "send", **fields})


def ran(time, life="first", call=AFTER, outcome="returned", is_foreign=False):
    facts = {"life": life, "run": next(_runs), "worker": "w"}
    start = entry(
        "started",
        time,
        **{**facts, **call._asdict(), "is_foreign": is_foreign, "is_from_foreign": False},
        **{"taken_at": time, "is_atomic": True, "acks_late": call.name != PREVIEW},
    )
    ending = [entry("ended", time + 0.1, outcome=outcome, **facts)] if outcome else []
    return [entry("delivered", time, **facts), start, *ending]


def gone(time, life="first", process=None):
    return [entry("gone", time, life, process=process)]


def fault(began, ended, effects, life=None):
    return [entry("mended", ended, life, began=began, effects=effects)]


def skipped(time):
    return [entry("skipped", time, task_id="id", cause="revoked")]


def paused(locked_at, known_at, resuming_at):
    return [
        entry("paused", known_at, scope="campaign:1", locked_at=locked_at),
        entry("resuming", resuming_at, scope="campaign:1"),
    ]


def judge(calls, entries, once=False, records=None, **facts):
    """The campaign's first stop commits at 20, and its caller knows so at 21."""
    stop = Call("stop", "stop-id", CLEAN_UP, 1, epoch=0, is_shared=False, committed_at=20)
    if records is not None:
        records = [*records, Record("stop-id", "succeeded", CLEAN_UP, "", "w")]
    evidence = Evidence([*calls, stop], records=records, **facts)
    its_own = [entry("stopped", 21, call="stop"), *ran(21, "another", stop)[1:]]
    for each in [entry("published", 10), *entries, *its_own]:
        evidence.events[each.event].append(each)
    return check(evidence, once=once)


def findings(verdict, among):
    return {each for each in (*+verdict.counts, *verdict.violations) if each in among}


AHEAD = AFTER._replace(call="ahead", task_id="other")
STUCK = [entry("delivered", 10.5, call="ahead"), *ran(29, call=AHEAD)[1:]]
RETRYING = [*ran(30, outcome=None), entry("published", 30.05, call="retry")]


@pytest.mark.parametrize(
    ("calls", "entries", "violations"),
    [
        ([BEFORE], ran(11), set()),
        ([BEFORE], ran(20.5), set()),
        ([BEFORE], skipped(22), set()),
        ([AFTER], ran(22), set()),
        ([AFTER], [], {Violation.LOST}),
        ([AFTER], ran(22, outcome=None), {Violation.LOST}),
        ([], ran(11), {Violation.ROLLED_BACK}),
        ([BEFORE], ran(9), {Violation.EARLY}),
        ([BEFORE], ran(22), {Violation.OUTLIVED_CUTOFF}),
        ([BEFORE], ran(22, is_foreign=True), set()),
        ([AFTER], [*paused(30, 31, 40), *ran(35)], {Violation.STARTED_IN_PAUSE}),
        ([AFTER], [*paused(30, 31, 40), *ran(35, is_foreign=True)], set()),
        ([AFTER], [*paused(30, 31, 40), *ran(30.5)], set()),
        ([AFTER], [*paused(30, 31, 40), *ran(41)], set()),
        ([AFTER], [*paused(30, 32, 31), *ran(35)], set()),
        ([BEFORE], skipped(19), {Violation.WRONGLY_SKIPPED}),
        ([AFTER], skipped(22), {Violation.WRONGLY_SKIPPED, Violation.LOST}),
        ([OUTSIDE], [*gone(10.05), *fault(11, 12, DROPS)], {Violation.LOST}),
        ([OUTSIDE], [*fault(9, 11, AWAY), *gone(10.05), *fault(11, 12, DROPS)], set()),
        ([OUTSIDE], [*fault(10.1, 11, CRASH), *fault(11, 12, DROPS)], set()),
        ([OUTSIDE], [*fault(9, 11, AWAY), *gone(19), *fault(11, 12, DROPS)], {Violation.LOST}),
        ([OUTSIDE], [*fault(9, 11, AWAY), *gone(10.05)], {Violation.LOST}),
        ([UNSCOPED], [*fault(10.1, 11, CRASH), *fault(11, 12, DROPS)], {Violation.LOST}),
        ([AFTER, RETRY], [*RETRYING, *gone(30.06), *ran(35, "second")], set()),
        ([AFTER, RETRY], [*RETRYING, *gone(34), *ran(35, "second")], {Violation.LOST}),
        ([AFTER, RETRY], [*RETRYING, *gone(30.06)], {Violation.LOST}),
        # Only on the shared queue, and only to a fault that came while it was under way.
        ([AFTER], fault(11, 12, DROPS), {Violation.LOST}),
        ([SHARED], fault(11, 12, DROPS), set()),
        ([SHARED], fault(5, 6, DROPS), {Violation.LOST}),
        ([SHARED], fault(11, 12, CRASH), {Violation.LOST}),
        ([SHARED], [entry("delivered", 11), *fault(30, 31, DROPS)], {Violation.LOST}),
        ([SHARED, AHEAD], [*STUCK, entry("delivered", 11), *fault(30, 31, DROPS)], set()),
    ],
)
def test_histories(calls, entries, violations):
    assert judge(calls, entries).violations.keys() == violations


@pytest.mark.parametrize(
    ("call", "outcome", "between", "finding"),
    [
        (AFTER, "returned", [], Violation.DUPLICATED),
        (AFTER, "returned", fault(30, 31, DROPS), Violation.DUPLICATED),
        (AFTER, None, gone(35), Count.RESTARTS),
        (AFTER, None, gone(35, process=1), Count.RESTARTS),
        (AFTER, None, gone(35, process=2), Violation.DUPLICATED),
        (AFTER, None, gone(55), Violation.DUPLICATED),
        (UNSCOPED, None, gone(35), Violation.DUPLICATED),
        (AFTER, "returned", gone(30.2), Count.RESTARTS),
        (AFTER, "returned", [*fault(30, 34, [Effect.BROKER_AWAY]), *gone(35)], Count.RESTARTS),
        (AFTER, "returned", gone(35), Violation.DUPLICATED),
        (AFTER, "returned", [*fault(30, 34, AWAY), *gone(35)], Count.RESTARTS),
        (AFTER, "returned", [*fault(33, 36, AWAY), *gone(35)], Violation.DUPLICATED),
        (AFTER, "returned", [*fault(30, 35, [Effect.FREEZES], "first"), *gone(35)], Count.RESTARTS),
        (UNSCOPED, "returned", fault(29, 31, AWAY), Count.UNCLAIMED),
        (UNSCOPED, "returned", fault(35, 36, AWAY), Violation.DUPLICATED),
        (AFTER, "returned", fault(29, 31, AWAY), Violation.DUPLICATED),
        (AFTER, "returned", fault(30.3, 32, CRASH), Count.FORGOTTEN),
        (AFTER, "returned", fault(30.3, 32, RESTART), Violation.DUPLICATED),
        (AFTER, "returned", fault(35, 36, CRASH), Violation.DUPLICATED),
    ],
)
def test_a_second_start_needs_a_rule(call, outcome, between, finding):
    entries = [*ran(30, "first", call, outcome), *between, *ran(50, "second", call)]
    kinds = {*Violation, Count.RESTARTS, Count.UNCLAIMED, Count.FORGOTTEN}

    assert findings(judge([call], entries), kinds) == {finding}
    with_once = finding if finding == Count.RESTARTS else Violation.DUPLICATED
    assert findings(judge([call], entries, once=True), kinds) == {with_once}


def test_a_second_start_on_the_shared_queue_is_ours_unless_a_foreign_worker_took_part():
    assert judge([SHARED], [*ran(30), *ran(31, is_foreign=True)]).violations == {}
    assert judge([SHARED], [*ran(30), *ran(31)]).violations.keys() == {Violation.DUPLICATED}


def cut_off(time, life="first", call=AFTER):
    return [*ran(time, life, call, outcome=None), *gone(time + 1, life)]


@pytest.mark.parametrize(
    ("call", "reason", "entries", "finding"),
    [
        (UNSCOPED, UNKNOWN, cut_off(30, call=UNSCOPED), Count.FAILED_BY_DEATH),
        (UNSCOPED, UNKNOWN, [entry("delivered", 30, worker="w"), *gone(31)], Count.FAILED_BY_DEATH),
        (UNSCOPED, UNKNOWN, [*ran(30, call=UNSCOPED), *gone(30.2)], Count.FAILED_UNRECORDED),
        (UNSCOPED, UNKNOWN, [*ran(30, call=UNSCOPED), *gone(35)], Violation.FALSE_ALARM),
        (UNSCOPED, UNKNOWN, ran(30, call=UNSCOPED, outcome=None), Violation.FALSE_ALARM),
        (UNSCOPED, UNKNOWN, gone(31), Violation.FALSE_ALARM),
        (AFTER, UNKNOWN, cut_off(30), Violation.FALSE_ALARM),
        (
            AFTER,
            TOO_OFTEN,
            [e for n in range(4) for e in cut_off(30 + 2 * n, n)],
            Count.FAILED_BY_DEATH,
        ),
        (
            AFTER,
            TOO_OFTEN,
            [e for n in range(3) for e in cut_off(30 + 2 * n, n)],
            Violation.FALSE_ALARM,
        ),
        (AFTER, IN_OUTAGE, [*fault(29, 35, AWAY), *cut_off(30)], Count.FAILED_IN_OUTAGE),
        (AFTER, IN_OUTAGE, [*fault(29, 35, AWAY), *gone(31)], Violation.FALSE_ALARM),
        (AFTER, IN_OUTAGE, cut_off(30), Violation.FALSE_ALARM),
        (AFTER, IN_DOUBT, fault(12, 13, RESTART), Count.FAILED_IN_DOUBT),
        (AFTER, IN_DOUBT, fault(5, 6, RESTART), Violation.FALSE_ALARM),
        (AFTER, IN_DOUBT, fault(12, 13, AWAY), Violation.FALSE_ALARM),
        (AFTER, IN_DOUBT, [*ran(30), *fault(30.3, 32, CRASH)], Count.FAILED_FORGOTTEN),
        (AFTER, IN_DOUBT, [*ran(30), *fault(35, 36, CRASH)], Violation.FALSE_ALARM),
        (AFTER, "it was purged, deleted or evicted", fault(11, 12, DROPS), Violation.FALSE_ALARM),
    ],
)
def test_a_failed_task_needs_a_true_reason(call, reason, entries, finding):
    verdict = judge([call], entries, records=[Record("id", "failed", call.name, reason, "w")])

    assert findings(verdict, {*Violation, finding}) == {finding}


@pytest.mark.parametrize(
    ("calls", "entries", "state", "worker", "is_right"),
    [
        ([AFTER], ran(30), "succeeded", "w", True),
        ([AFTER], ran(30), "succeeded", "another", False),
        ([AFTER], ran(30), "errored", "w", False),
        ([AFTER], ran(30), "running", "w", False),
        ([AFTER], ran(30), None, None, False),
        ([SHARED], ran(30, is_foreign=True), None, None, True),
        ([AFTER], ran(30, outcome="raised"), "errored", "w", True),
        ([AFTER], ran(30, outcome="raised"), "succeeded", "w", False),
        ([AFTER], ran(30, outcome="skipped"), "revoked", "w", True),
        ([BEFORE], [], "revoked", None, True),
        ([BEFORE], [], "succeeded", None, False),
        ([BEFORE], ran(11), "revoked", "w", False),
        ([AFTER], [], "revoked", None, False),
        ([], [], "revoked", None, False),
    ],
)
def test_each_record_must_agree_with_the_evidence(calls, entries, state, worker, is_right):
    records = [Record("id", state, "send_message", "", worker)] if state else []

    verdict = judge(calls, entries, records=records)
    assert (Violation.WRONG_RECORD not in verdict.violations) == is_right


def test_only_a_task_that_is_accounted_for_excuses_a_stranded_campaign():
    assert judge([AFTER], ran(22), unfinished={1}).violations == {Violation.STRANDED: [1]}

    failed = [Record("id", "failed", "send_message", IN_DOUBT, None)]
    verdict = judge([AFTER], fault(12, 13, RESTART), records=failed, unfinished={1, 2})
    assert verdict.violations == {Violation.STRANDED: [2]}


@pytest.mark.parametrize(("died_at", "violations"), [(30.2, set()), (39, {Violation.FALSE_ALARM})])
def test_a_try_that_died_with_its_retry_unrecorded_may_be_failed(died_at, violations):
    calls = [UNSCOPED, OUTSIDE._replace(call="retry")]
    entries = [*ran(30, call=UNSCOPED, outcome="retried"), *gone(died_at)]
    record = Record("id", "failed", PREVIEW, UNKNOWN, "w")
    assert judge(calls, entries, records=[record]).violations.keys() == violations
