"""Whose row is it? An environment is one database and one broker, and it takes only its own.

URLs alone cannot tell: one broker has many spellings, and two brokers may share one. So each row
and heartbeat has an origin, and the broker has a marker for each address that has reached it, for
each database that has used it, and for its own token. A row is ours if our broker has the markers
of its address and of its database, unless its token is that of another broker.
"""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import NamedTuple

from django.db import connections

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import heartbeats, rows, schema
from celery_safeguards.db.connections import Database
from celery_safeguards.db.rows import Row
from celery_safeguards.db.sql import Connection
from celery_safeguards.relay.markers import SYNC_EVERY
from celery_safeguards.relay.publisher import ANSWER_WITHIN, Publisher, for_callers
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import printable

#: Seconds for which a process's first commit waits for its markers to be written.
FIRST_COMMIT_WAITS = 0.25
#: A heartbeat this recent shows that its broker is still there.
BROKER_ALIVE_FOR = 1.5 * heartbeats.BEAT_EVERY
MAX_ALIAS_LENGTH = 50


class Origin(NamedTuple):
    database: str
    address: str
    #: Empty if the writer had not reached its broker.
    token: str
    alias: str

    @classmethod
    def load(cls, text: str) -> "Origin":
        return cls._make([*text.split(":", 3), "", "", ""][:4])


class Environment:
    def __init__(
        self, app: App, publisher: Publisher | None = None, *, background: bool = False
    ) -> None:
        self.namespace, self._publisher = conf.namespace(app), publisher or for_callers(app)
        self._markers, self._is_background = self._publisher.markers, background

    def origin(self, connection: Connection, wait: float = 0) -> str:
        """For what is written now. The broker is told of a new database within `wait` seconds."""
        markers, database = self._markers, schema.require(connection).identity
        if markers.add(database) and wait:
            self._publisher.sync_markers(wait)
        return f"{database}:{markers.address}:{markers.token}:{_short(connection.alias)}"

    def keep(
        self, connection: Connection, new: Sequence[Row], before_commit: Callable[[], None]
    ) -> None:
        lifecycle.keep(connection, self.namespace, self.origin(connection), new, before_commit)

    def owns(self, connection: Connection, text: str) -> bool | None:
        """Whether what has this origin is ours. None while the broker cannot be asked."""
        if not text:  # Release 0.1 wrote it.
            return True
        origin = Origin.load(text)
        if is_copy(connection, origin):
            return False
        needed = {origin.address, origin.database} - {schema.require(connection).identity}
        if set(map(self._markers.has, {*needed, origin.token} - {""})) != {True}:
            self._publisher.sync_markers(ANSWER_WITHIN)
        if not self._markers.is_supported:  # The address has to stand in.
            return origin.address == self._markers.address
        answers = set(map(self._markers.has, needed))
        if False in answers or self._is_of_other_broker(connection, origin.token):
            return False
        if origin.token and self._markers.is_synced and self._markers.has(origin.token) is None:
            return None
        return None if None in answers else True

    def _is_of_other_broker(self, connection: Connection, token: str) -> bool:
        """A token that our broker lacks may also be its own, from before it lost its data."""
        if not token or self._markers.has(token) is not False:
            return False
        if token in self._markers.other_tokens:
            return True
        if connection.alias == conf.settings().database:
            return token in self._live_tokens(connection)
        return token in Database(background=self._is_background).run(self._live_tokens)

    def _live_tokens(self, connection: Connection) -> set[str]:
        live = heartbeats.alive(connection, self.namespace, BROKER_ALIVE_FOR)
        return {Origin.load(origin).token for origin in live.values()} - {""}

    def note_other_brokers(self, connection: Connection) -> None:
        """Remember their tokens, so that their rows are left while their workers restart too."""
        # By then, each process of our own has put back its token from before a loss of data.
        if monotonic() - self._markers.token_since > 3 * SYNC_EVERY:
            absent = [t for t in self._live_tokens(connection) if self._markers.has(t) is False]
            self._markers.other_tokens.update(absent)

    def own_origins(self, connection: Connection) -> list[str]:
        """Of the origins that the table's rows have."""
        return [
            each for each in rows.origins(connection, self.namespace) if self.owns(connection, each)
        ]

    def live_workers(self, connection: Connection) -> list[int]:
        """The ids of the live heartbeats, but for those known to be another environment's."""
        live = heartbeats.alive(connection, self.namespace)
        others = {each for each in set(live.values()) if self.owns(connection, each) is False}
        return [worker for worker, origin in live.items() if origin not in others]


def is_copy(connection: Connection, origin: Origin) -> bool:
    """Whether the row was written on another alias, of which this database is a copy."""
    if origin.alias == _short(connection.alias):
        return False
    for alias in connections:
        if _short(alias) == origin.alias and schema.may_hold_rows(connections[alias]):
            return schema.address(alias) != schema.address(connection.alias)
    return origin.database != schema.require(connection).identity  # Its writer has other names.


def _short(alias: str) -> str:
    return printable(alias, MAX_ALIAS_LENGTH)
