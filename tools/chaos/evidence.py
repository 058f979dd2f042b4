"""What was committed and what ran, from the app's own tables and the ledger."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tests.support.ledger import Entry, Ledger

CLEAN_UP = "revoke_scope"
PREVIEW = "send_preview"
#: The one queue that a stock worker and one of release 0.1 read too.
SHARED = "shared"
QUEUES = ("celery", "fast", "slow", SHARED)
TABLE = "chaos_call"
SCHEMA = (
    f"CREATE TABLE {TABLE} "
    "(id text, task_id text, name varchar(20), campaign int, epoch int, is_shared boolean)",
    f"CREATE INDEX stops ON {TABLE} (name, campaign)",
    "INSERT INTO campaigns_campaign (subject, body, state) VALUES ('First', '', 'stopped')",
)


class Call(NamedTuple):
    """One `apply_async`. A retry is a call of its own, with the same task id."""

    call: str
    task_id: str
    name: str
    campaign: int
    epoch: int | None
    is_shared: bool
    #: By PostgreSQL's record, or else when COMMIT was sent. None outside a transaction.
    committed_at: float | None


class Record(NamedTuple):
    """What the plugin says of a task. It is to be judged, and proves nothing."""

    id: str
    state: str
    task: str
    reason: str
    worker: str | None


@dataclass
class Evidence:
    calls: list[Call] = field(default_factory=list)
    events: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    #: The campaigns that are running, and have recipients left.
    unfinished: set[int] = field(default_factory=set)
    #: None for stock Celery, which keeps none.
    records: list[Record] | None = None
    #: Why the run did not come to rest, if it did not.
    unrest: list[str] = field(default_factory=list)


def gather(
    query: Callable[[str], list[tuple[Any, ...]]], committed_at: str, ledger: Ledger
) -> Evidence:
    """`committed_at` is the database's expression for that."""
    evidence = Evidence()
    for entry in ledger.entries():
        evidence.events[entry.event].append(entry)
    sent_at = {call: entry.time for entry in evidence.events["committing"] for call in entry.calls}
    evidence.calls = [
        Call(*row, at or sent_at[row[0]])
        for *row, at in query(f"SELECT {TABLE}.*, {committed_at} FROM {TABLE}")
    ]
    evidence.calls += [
        Call(*(getattr(entry, name, None) for name in Call._fields))
        for entry in evidence.events["accepted"]
    ]
    unfinished = query(
        "SELECT DISTINCT c.id FROM campaigns_campaign c JOIN campaigns_recipient r "
        "ON r.campaign_id = c.id WHERE c.state = 'running' AND r.sent_at IS NULL"
    )
    evidence.unfinished = {campaign for (campaign,) in unfinished}
    return evidence
