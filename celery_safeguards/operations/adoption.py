"""Rows that no live environment will send, and taking them over."""

from typing import NamedTuple

from celery_safeguards import lifecycle
from celery_safeguards.db import heartbeats
from celery_safeguards.db.rows import State
from celery_safeguards.operations import queries, search
from celery_safeguards.operations.queries import Selection
from celery_safeguards.operations.storage import Storage
from celery_safeguards.relay.ownership import Origin
from celery_safeguards.relay.publisher import ANSWER_WITHIN, for_callers


class Stranded(NamedTuple):
    database: str
    origin: str
    #: How many have not ended, and how many have.
    total: int
    ended: int
    #: When the newest of them was stored.
    until: int


def stranded(storage: Storage) -> list[Stranded]:
    """This namespace's rows for another broker, where that has no live relay on this database."""
    if not (left := storage.left_origins):
        return []
    beats = set(storage.main.run(heartbeats.alive, storage.namespace).values())
    others = [
        Origin.load(each) for each in beats if storage.owns(storage.main_alias, each) is False
    ]
    found = []
    for alias, _, text in left:
        origin = Origin.load(text)
        is_served = any(
            origin.address == other.address or origin.token == other.token != "" for other in others
        )
        if not is_served and not storage.is_copy(alias, text):
            selection = Selection(storage.namespace, [*State.ALL, State.PASSED], origin=text)
            groups = storage.databases[alias].run(queries.groups, selection)
            until = max((group.newest for group in groups), default=0)
            ended = search.total([group for group in groups if group.state in State.ENDED])
            found.append(Stranded(alias, text, search.total(groups) - ended, ended, until))
    return found


def adopt(storage: Storage, rows: Stranded) -> None:
    database = storage.databases[rows.database]
    ours = database.run(storage.environment.origin)
    for_callers(storage.app).sync_markers(ANSWER_WITHIN)  # For relays with another spelling.
    database.run(lifecycle.adopt, storage.namespace, rows.origin, ours)


def delete(storage: Storage, rows: Stranded) -> None:
    database = storage.databases[rows.database]
    database.run(lifecycle.delete_foreign, storage.namespace, rows.origin, rows.until)
