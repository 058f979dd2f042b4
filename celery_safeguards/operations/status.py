"""What is stuck, since when, and whether it needs a person."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from celery_safeguards.db.rows import State
from celery_safeguards.operations import fleet, reports
from celery_safeguards.operations.places import Places
from celery_safeguards.operations.reports import Group, Overdue, Revoked, Selection
from celery_safeguards.operations.wording import counted, duration, iso
from celery_safeguards.utils.timestamps import SECOND, span

#: Seconds past its due time after which a message should long have been sent.
OVERDUE_AFTER = 60
RECENT_REVOCATIONS = 5

#: The most urgent first.
MEANINGS = {
    State.FAILED: "given up on, and kept for replay",
    State.PARKED: "a worker could not run them",
    State.WAITING: "committed, and not yet with the broker",
    State.HELD: "not due for a long time",
}
PROBLEM_KINDS = ("failed", "overdue", "no_relay", "orphaned", "unreachable")


class Problem(NamedTuple):
    kind: str
    text: str


@dataclass(frozen=True)
class Status:
    now: int
    #: None for all of them.
    namespace: str | None
    groups: list[Group]
    overdue: int
    relays: list[fleet.Member]
    revocations: list[Revoked]
    #: The count of messages in each of the other namespaces.
    elsewhere: dict[str, int]
    problems: list[Problem]

    def total(self, state: str) -> int:
        return sum(group.total for group in self.groups if group.state == state)

    def oldest(self, state: str) -> int | None:
        return min((group.oldest for group in self.groups if group.state == state), default=None)

    def age(self, instant: int) -> float:
        return max(self.now - instant, 0) / SECOND

    def as_json(self) -> dict[str, Any]:
        return {
            **{state: self.total(state) for state in State.ALL},
            "overdue": self.overdue,
            "namespace": self.namespace,
            "problems": [problem._asdict() for problem in self.problems],
            "groups": [
                {
                    "state": group.state,
                    "task": group.task,
                    "queue": group.queue,
                    "count": group.total,
                    "oldest_age": self.age(group.oldest),
                    "database": group.database,
                    "namespace": group.namespace,
                }
                for group in self.groups
            ],
            "relays": [
                {
                    "hostname": relay.hostname,
                    "namespace": relay.namespace,
                    "queues": relay.capabilities.queues,
                    "seen_at": iso(relay.seen_at),
                }
                for relay in self.relays
            ],
            "revocations": [
                {
                    "scope": revoked.scope,
                    "namespace": revoked.namespace,
                    "cutoff": iso(revoked.cutoff),
                    "covers_unstamped": revoked.covers_unstamped,
                }
                for revoked in self.revocations
            ],
            "other_namespaces": self.elsewhere,
        }


def survey(places: Places, namespace: str | None) -> Status:
    groups: list[Group] = []
    overdue: list[Overdue] = []
    due_before = places.now() - span(OVERDUE_AFTER)
    for database in places.databases.values():
        found = database.run(reports.groups, Selection())
        groups += found
        for name in sorted({group.namespace for group in found}):
            overdue.append(database.run(reports.overdue, name, due_before))
    ours = sorted((group for group in groups if namespace in (None, group.namespace)), key=urgency)
    elsewhere: Counter[str] = Counter()
    for group in groups:
        if namespace not in (None, group.namespace):
            elsewhere[group.namespace] += group.total
    everyone = fleet.alive(places, None)
    status = Status(
        now=places.now(),
        namespace=namespace,
        groups=ours,
        overdue=sum(late.total for late in overdue if namespace in (None, late.namespace)),
        relays=[member for member in everyone if namespace in (None, member.namespace)],
        revocations=places.main.run(reports.revocations, namespace, limit=RECENT_REVOCATIONS),
        elsewhere=dict(elsewhere),
        problems=[],
    )
    status.problems.extend(_problems(status, overdue, {member.namespace for member in everyone}))
    status.problems.extend(Problem("unreachable", gap) for gap in places.gaps())
    return status


def urgency(group: Group) -> tuple[int, int]:
    states = list(MEANINGS)
    return states.index(group.state) if group.state in states else len(states), group.oldest


def _problems(status: Status, overdue: list[Overdue], served: set[str]) -> list[Problem]:
    problems = []
    if failed := status.total(State.FAILED):
        text = f"{counted(failed, 'message')} failed. Mend the cause and replay, or discard."
        problems.append(Problem("failed", text))
    for late in (late for late in overdue if late.total):
        facts = (
            f"{counted(late.total, 'message')} of namespace {late.namespace!r} in database "
            f"{late.database!r} should have been sent up to "
            f"{duration(status.now - late.due_since)} ago"
        )
        if status.namespace in (None, late.namespace):
            hint = "Check the broker and the relays' logs."
            if late.namespace not in served:
                hint = "Start a relay."
            problems.append(Problem("overdue", f"{facts}. {hint}"))
        elif late.namespace not in served:
            hint = "Start a worker of that app, or a relay with that NAMESPACE."
            problems.append(Problem("orphaned", f"{facts}, and it has no live relay. {hint}"))
    if not status.relays:
        text = (
            "No relay is alive, so nothing sends stored messages. "
            "Start a worker with SafeguardsStep, or `manage.py safeguards relay`."
        )
        problems.append(Problem("no_relay", text))
    return problems
