"""Each kind of violation is found, and what only looks like one is not."""

import pytest

from tests.support.ledger import Entry
from tools.chaos.checker import Count, Violation, check
from tools.chaos.evidence import CLEAN_UP, Call, Evidence


def send(epoch):
    return Call("send", "send-id", "send_message", campaign=1, epoch=epoch, committed_at=10)


def delivered(publication="first"):
    return Entry(event="delivered", publication=publication)


def started(time, origin="first", publication="first"):
    fields = {"name": "send_message", "origin": origin, "publication": publication, "pid": 1}
    fields["campaign"] = 1
    return Entry(event="started", call="send", time=time, taken_at=time, is_atomic=True, **fields)


def ran(time, origin="first", publication=None):
    publication = publication or origin
    finished = Entry(event="finished", call="send")
    return [delivered(publication), started(time, origin, publication), finished]


def skipped(time):
    return [Entry(event="skipped", task_id="send-id", cause="revoked", time=time)]


def judge(calls, entries, once=False, **facts):
    """The campaign's first stop commits at 20, and its caller knows so at 21."""
    stop = Call("stop", "stop-id", CLEAN_UP, campaign=1, epoch=0, committed_at=20)
    evidence = Evidence([*calls, stop], **facts)
    its_own = [Entry(event="stopped", call="stop", time=21), Entry(event="finished", call="stop")]
    for entry in [*entries, *its_own]:
        evidence.events[entry.event].append(entry)
    return check(evidence, once=once)


def paused(locked_at, known_at, resuming_at):
    return [
        Entry(event="paused", scope="campaign:1", locked_at=locked_at, time=known_at),
        Entry(event="resuming", scope="campaign:1", time=resuming_at),
    ]


BEFORE, AFTER = send(epoch=0), send(epoch=1)


@pytest.mark.parametrize(
    ("calls", "entries", "violations"),
    [
        ([BEFORE], ran(11), set()),
        ([BEFORE], ran(20.5), set()),
        ([BEFORE], skipped(22), set()),
        ([AFTER], ran(22), set()),
        ([AFTER], [], {Violation.LOST}),
        ([AFTER], [started(22)], {Violation.LOST}),
        ([], ran(11), {Violation.ROLLED_BACK}),
        ([BEFORE], ran(9), {Violation.EARLY}),
        ([BEFORE], ran(22), {Violation.OUTLIVED_CUTOFF}),
        ([AFTER], [*paused(30, 31, 40), *ran(35)], {Violation.STARTED_IN_PAUSE}),
        ([AFTER], [*paused(30, 31, 40), *ran(30.5)], set()),
        ([AFTER], [*paused(30, 31, 40), *ran(41)], set()),
        ([AFTER], [*paused(30, 32, 31), *ran(35)], set()),
        ([BEFORE], skipped(19), {Violation.WRONGLY_SKIPPED}),
        ([AFTER], skipped(22), {Violation.WRONGLY_SKIPPED, Violation.LOST}),
    ],
)
def test_histories(calls, entries, violations):
    assert judge(calls, entries).violations.keys() == violations


def test_a_second_publication_is_our_duplicate_and_a_redelivery_is_not():
    redelivered = [*ran(11), *ran(12)]
    assert judge([BEFORE], redelivered, once=True).violations == {}

    both = [*redelivered, *ran(13, "second")]
    counts = judge([BEFORE], both).counts
    assert (counts[Count.OUR_DUPLICATES], counts[Count.REDELIVERED]) == (1, 1)
    assert judge([BEFORE], both).violations == {}
    assert judge([BEFORE], both, once=True).violations == {Violation.DUPLICATED: [BEFORE]}


def test_putting_a_delivery_back_is_a_duplicate_only_if_it_also_ran():
    put_back = ran(12, "first", publication="put back")

    assert judge([BEFORE], [*ran(11), delivered(), *put_back], once=True).violations == {}
    assert Violation.DUPLICATED in judge([BEFORE], [*ran(11), *put_back], once=True).violations
    parked_twice = [delivered(), delivered(), *put_back, *ran(13, "first", publication="again")]
    assert Violation.DUPLICATED in judge([BEFORE], parked_twice, once=True).violations


def test_only_what_celery_dropped_excuses_a_stranded_campaign():
    assert judge([AFTER], ran(22), unfinished={1}).violations == {Violation.STRANDED: [1]}

    verdict = judge([AFTER], [], unfinished={1, 2}, dropped={"send"})
    assert verdict.violations == {Violation.STRANDED: [2]}
    assert verdict.counts[Count.DROPPED] == 1
