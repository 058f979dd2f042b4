"""What is stuck, since when, and whether it needs a person.

`Status` is ready to show: the command, its JSON, the admin and the metrics only lay it out.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass

from celery_safeguards.db.revocations import AHEAD_BY, FOREVER
from celery_safeguards.db.rows import State
from celery_safeguards.models import Pause, Revocation
from celery_safeguards.operations import queries, search
from celery_safeguards.operations.adoption import stranded
from celery_safeguards.operations.consumers import Consumers
from celery_safeguards.operations.fit import unrunnable_held
from celery_safeguards.operations.formatting import counted, duration, iso, quoted
from celery_safeguards.operations.queries import Group, Overdue, Selection
from celery_safeguards.operations.reasons import explained
from celery_safeguards.operations.storage import Storage
from celery_safeguards.utils.timestamps import SECOND, span

#: Seconds past its due time after which a message should long have been sent.
OVERDUE_AFTER = 60
RECENT_REVOCATIONS = 5
MAX_PAUSES_NAMED = 20

#: The most urgent first.
MEANINGS: dict[str, str] = {
    State.FAILED: "given up on, and kept for replay",
    State.PARKED: "a worker could not run them",
    State.WAITING: "committed, and not yet with the broker",
    State.HELD: "not due for a long time",
}
#: These are no backlog: they wait on purpose, or the broker or a worker has them.
ACTIVE_MEANINGS: dict[str, str] = {
    State.PAUSED: "waiting for their scope to be resumed",
    State.QUEUED: "with the broker, and not yet started",
    State.RUNNING: "started, and not yet ended",
}
ALL_MEANINGS: dict[str, str] = {
    **MEANINGS,
    **ACTIVE_MEANINGS,
    State.SUCCEEDED: "ran to their end",
    State.ERRORED: "raised an error, with no retry left",
    State.REVOKED: "skipped on purpose",
}


# The fields of these classes are the keys of `status --json`. Each `age` is text, like "3h05m".
@dataclass(frozen=True)
class StateLine:
    state: str
    meaning: str
    count: int
    #: Empty if there is no message.
    age: str


@dataclass(frozen=True)
class GroupLine:
    state: str
    task: str
    queue: str
    count: int
    #: In seconds.
    oldest_age: float
    oldest_at: str
    age: str
    database: str
    namespace: str


@dataclass(frozen=True)
class RelayLine:
    hostname: str
    namespace: str
    queues: list[str]
    seen_at: str
    age: str


@dataclass(frozen=True)
class RevocationLine:
    scope: str
    namespace: str
    cutoff: str
    covers_unstamped: bool
    #: Empty if it is forever.
    age: str
    forever: bool


@dataclass(frozen=True)
class PauseLine:
    scope: str
    namespace: str
    paused_at: str
    #: In seconds.
    paused_for: float
    age: str


@dataclass(frozen=True)
class Problem:
    kind: str
    text: str


@dataclass(frozen=True)
class Status:
    overdue: int
    #: None for all of them.
    namespace: str | None
    problems: list[Problem]
    states: list[StateLine]
    groups: list[GroupLine]
    #: The same two for the paused, queued and running tasks.
    active_states: list[StateLine]
    active_groups: list[GroupLine]
    relays: list[RelayLine]
    #: The latest few, and then a few that are forever.
    revocations: list[RevocationLine]
    #: The oldest few, and how many there are.
    pauses: list[PauseLine]
    paused_scopes: int
    #: The seconds for which tasks have waited on each.
    unread_queues: dict[str, float]
    #: The count of messages in each.
    other_namespaces: dict[str, int]

    def as_json(self) -> dict[str, object]:
        counts = {line.state: line.count for line in (*self.states, *self.active_states)}
        return {**counts, **asdict(self)}


@dataclass(frozen=True)
class Facts:
    """What the databases hold, in every namespace, but for another environment's rows."""

    storage: Storage
    #: The one that was asked about, or None for all.
    namespace: str | None
    now: int
    groups: list[Group]
    overdue: list[Overdue]
    relays: list[search.Relay]
    #: The latest, of the namespace that was asked about.
    revocations: list[Revocation]
    #: None if another app's namespace was asked about, since that may have another broker.
    consumers: Consumers | None

    @classmethod
    def read(cls, storage: Storage, namespace: str | None) -> "Facts":
        left = storage.left_origins
        groups = search.groups(storage, Selection(without=left))
        now = storage.now()
        overdue = [
            storage.databases[alias].run(queries.overdue, name, now - span(OVERDUE_AFTER), left)
            for alias, name in sorted({(group.database, group.namespace) for group in groups})
        ]
        overdue = [late for late in overdue if late.total]
        latest = storage.main.run(
            queries.revocations, namespace, until=FOREVER - 1, limit=RECENT_REVOCATIONS
        )
        relays = search.live_relays(storage, None)
        consumers = Consumers(storage, relays) if namespace in (None, storage.namespace) else None
        return cls(storage, namespace, now, groups, overdue, relays, latest, consumers)

    @property
    def has_outage(self) -> bool:
        """Whether the broker is away, from here or from the workers."""
        return bool(self.consumers and (self.storage.broker_error or self.consumers.cut_off))

    @property
    def unread(self) -> dict[str, int]:
        return self.consumers.unread if self.consumers else {}

    def is_ours(self, item: Group | Overdue | search.Relay) -> bool:
        return self.namespace in (None, item.namespace)

    def has_relay(self, namespace: str) -> bool:
        return any(relay.namespace == namespace for relay in self.relays)


def read_status(storage: Storage, namespace: str | None) -> Status:
    facts = Facts.read(storage, namespace)
    now, groups = facts.now, group_lines(filter(facts.is_ours, facts.groups), facts.now)
    others: Counter[str] = Counter()
    for group in facts.groups:
        if not facts.is_ours(group):
            others[group.namespace] += group.total
    active = Selection(namespace, list(ACTIVE_MEANINGS), without=storage.left_origins)
    active_groups = group_lines(search.groups(storage, active), now)
    pauses = storage.main.run(queries.pauses, namespace, limit=MAX_PAUSES_NAMED)
    forever = storage.main.run(
        queries.revocations, namespace, since=FOREVER, limit=RECENT_REVOCATIONS
    )
    return Status(
        overdue=sum(late.total for late in facts.overdue if facts.is_ours(late)),
        namespace=namespace,
        problems=[Problem(kind, text) for kind, find in PROBLEMS.items() for text in find(facts)],
        states=[_state_line(state, groups) for state in MEANINGS],
        groups=groups,
        active_states=[_state_line(state, active_groups) for state in ACTIVE_MEANINGS],
        active_groups=active_groups,
        relays=[
            RelayLine(
                hostname=relay.hostname,
                namespace=relay.namespace,
                queues=list(relay.capabilities.queues),
                seen_at=iso(relay.seen_at),
                age=duration(now - relay.seen_at),
            )
            for relay in filter(facts.is_ours, facts.relays)
        ],
        revocations=[
            RevocationLine(
                scope=row.scope,
                namespace=row.namespace,
                cutoff=iso(row.cutoff),
                covers_unstamped=row.covers_unstamped,
                age="" if row.cutoff == FOREVER else duration(now - row.cutoff),
                forever=row.cutoff == FOREVER,
            )
            for row in (*facts.revocations, *forever)
        ],
        pauses=[_pause_line(pause, now) for pause in pauses],
        paused_scopes=storage.main.run(queries.count_pauses, namespace),
        unread_queues={queue: (now - since) / SECOND for queue, since in facts.unread.items()},
        other_namespaces=dict(others),
    )


def group_lines(groups: Iterable[Group], now: int) -> list[GroupLine]:
    """The most urgent state first, and within it the oldest."""
    rank = {state: position for position, state in enumerate(ALL_MEANINGS)}
    return [
        GroupLine(
            state=group.state,
            task=group.task,
            queue=group.queue,
            count=group.total,
            oldest_age=max(now - group.oldest, 0) / SECOND,
            oldest_at=iso(group.oldest),
            age=duration(now - group.oldest),
            database=group.database,
            namespace=group.namespace,
        )
        for group in sorted(groups, key=lambda each: (rank.get(each.state, len(rank)), each.oldest))
    ]


def _state_line(state: str, groups: list[GroupLine]) -> StateLine:
    lines = [line for line in groups if line.state == state]
    count = sum(line.count for line in lines)
    return StateLine(state, ALL_MEANINGS[state], count, age=lines[0].age if lines else "")


def _pause_line(pause: Pause, now: int) -> PauseLine:
    age = max(now - pause.made_at, 0)
    return PauseLine(pause.scope, pause.namespace, iso(pause.made_at), age / SECOND, duration(age))


def _failed(facts: Facts) -> Iterator[str]:
    ours = filter(facts.is_ours, facts.groups)
    if failed := search.total(group for group in ours if group.state == State.FAILED):
        yield (
            f"{counted(failed, 'message')} failed. Fix the cause and replay, or discard. "
            "`manage.py safeguards list --state failed` says why; `replay --state failed` sends."
        )


def _overdue(facts: Facts) -> Iterator[str]:
    for late in filter(facts.is_ours, facts.overdue):
        has_relay = facts.has_relay(late.namespace)
        hint = "Check the broker and the workers' logs." if has_relay else "Start a worker."
        if facts.has_outage and late.namespace == facts.storage.namespace:
            hint = "They wait for the broker."
        yield f"{_describe(late, facts.now)}. {hint}"


def _broker(facts: Facts) -> Iterator[str]:
    if not (facts.consumers and facts.has_outage):
        return
    error, cut_off = facts.storage.broker_error, facts.consumers.cut_off
    broker = f"The broker at {facts.storage.app.connection_for_write().as_uri()}"
    yield " ".join(
        [
            f"{broker} does not answer ({error})." if error else f"{broker} answers from here.",
            *([f"It is out of reach of {counted(cut_off, 'live worker')}."] if cut_off else []),
            "Stored messages are sent once it is back.",
        ]
    )


def _no_worker(facts: Facts) -> Iterator[str]:
    has_relay = facts.has_relay(facts.storage.namespace)
    if has_relay and facts.consumers and facts.consumers.has_no_worker():
        yield (
            "No worker is alive, so no task runs: `manage.py safeguards relay` only sends them. "
            "Start a worker."
        )


def _unread_queue(facts: Facts) -> Iterator[str]:
    for queue, since in facts.unread.items():
        yield (
            f"No worker reads queue {queue!r}, where tasks have waited for "
            f"{duration(facts.now - since)}. Start a worker on it, or fix their route."
        )


def _unrunnable(facts: Facts) -> Iterator[str]:
    ours = list(filter(facts.is_ours, facts.groups))
    for group, total, cause in unrunnable_held(facts.storage, ours, facts.relays):
        yield (
            f"No live worker on queue {group.queue!r} could run {counted(total, 'held message')} "
            f"of task {group.task!r}: {explained(cause)}. Deploy one that can before they are due, "
            "or list its name in RENAMED or RETIRED."
        )


def _no_relay(facts: Facts) -> Iterator[str]:
    # A worker's heartbeat ends with its connection to the broker.
    if not any(map(facts.is_ours, facts.relays)) and not facts.has_outage:
        yield (
            "No worker with SafeguardsStep is alive, so nothing sends stored messages. "
            "Start one, or `manage.py safeguards relay`, which only sends them."
        )


def _orphaned(facts: Facts) -> Iterator[str]:
    for late in facts.overdue:
        if not facts.is_ours(late) and not facts.has_relay(late.namespace):
            yield (
                f"{_describe(late, facts.now)}, and nothing is alive to send them. "
                "Start a worker of that app, or `manage.py safeguards relay` with that NAMESPACE."
            )


def _stranded(facts: Facts) -> Iterator[str]:
    found = stranded(facts.storage) if facts.namespace in (None, facts.storage.namespace) else []
    if total := sum(each.total for each in found):
        yield (
            f"{counted(total, 'message')} for another broker or "
            "database will not be sent. If the broker was replaced, run `manage.py safeguards "
            "adopt`. If this is a copy of another environment's database, add --delete."
        )


def _clock(facts: Facts) -> Iterator[str]:
    now = facts.storage.now()  # Not `facts.now`, which is from before the cutoffs were read.
    if ahead := [row for row in facts.revocations if row.cutoff > now + span(AHEAD_BY)]:
        yield (
            f"The database's clock was set back: cutoffs are {duration(ahead[0].cutoff - now)} "
            "ahead of it, and may not stop older tasks. Revoke their scopes again, such as "
            f"{', '.join(quoted(row.scope) for row in ahead)}."
        )
    for alias, database in facts.storage.databases.items():
        ours = [group for group in facts.groups if facts.is_ours(group) and group.database == alias]
        if ours and (step := max(g.newest for g in ours) - database.clock()) > span(AHEAD_BY):
            yield (
                f"The clock of database {alias!r} was set back by {duration(step)} or more. "
                "Held and parked messages are late by as much, unless you replay them."
            )


def _describe(late: Overdue, now: int) -> str:
    return (
        f"{counted(late.total, 'message')} of namespace {late.namespace!r} in database "
        f"{late.database!r} should have been sent up to {duration(now - late.due_since)} ago"
    )


#: Each kind of problem, with the function that gives a sentence for each case of it.
PROBLEMS: dict[str, Callable[[Facts], Iterable[str]]] = {
    "broker": _broker,
    "failed": _failed,
    "overdue": _overdue,
    "no_relay": _no_relay,
    "no_worker": _no_worker,
    "unread_queue": _unread_queue,
    "unrunnable": _unrunnable,
    "orphaned": _orphaned,
    "stranded": _stranded,
    "clock": _clock,
    "unreachable": lambda facts: facts.storage.warnings(),
}
