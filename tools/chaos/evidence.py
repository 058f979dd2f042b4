"""What was committed and what ran, from the app's own tables and the ledger."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tests.support.ledger import Entry, Ledger

CLEAN_UP = "revoke_scope"
PREVIEW = "send_preview"
TABLE = "chaos_call"
SCHEMA = f"""
    CREATE TABLE {TABLE} (call text, task_id text, name text, campaign int, epoch int);
    CREATE INDEX ON {TABLE} (campaign) WHERE name = '{CLEAN_UP}';
    INSERT INTO campaigns_campaign (subject, body, state) VALUES ('First', '', 'stopped');
"""


class Call(NamedTuple):
    """One `apply_async`. A retry is a call of its own, with the same task id."""

    call: str
    task_id: str
    name: str
    campaign: int
    epoch: int | None
    #: By PostgreSQL's record. None for a call outside a transaction.
    committed_at: float | None


@dataclass
class Evidence:
    calls: list[Call] = field(default_factory=list)
    events: dict[str, list[Entry]] = field(default_factory=lambda: defaultdict(list))
    #: The campaigns that are running, and have recipients left.
    unfinished: set[int] = field(default_factory=set)
    #: The calls that Redis handed to a worker, which never got to register them.
    dropped: set[str] = field(default_factory=set)
    #: Why the run did not come to rest, if it did not.
    unrest: list[str] = field(default_factory=list)


def gather(query: Callable[[str], list[tuple[Any, ...]]], ledger: Ledger) -> Evidence:
    evidence = Evidence()
    for entry in ledger.entries():
        evidence.events[entry.event].append(entry)
    committed_at = "extract(epoch FROM pg_xact_commit_timestamp(xmin))::float"
    evidence.calls = [Call(*row) for row in query(f"SELECT *, {committed_at} FROM {TABLE}")]
    evidence.calls += [
        Call(entry.call, entry.task_id, entry.name, entry.campaign, entry.epoch, None)
        for entry in evidence.events["accepted"]
    ]
    unfinished = query(
        "SELECT DISTINCT c.id FROM campaigns_campaign c JOIN campaigns_recipient r "
        "ON r.campaign_id = c.id WHERE c.state = 'running' AND r.sent_at IS NULL"
    )
    evidence.unfinished = {campaign for (campaign,) in unfinished}
    return evidence
