"""Whose row is it? An environment is one database and one broker, and it takes only its own.

URLs alone cannot tell: one broker has many spellings, and two brokers may share one. So each row
and heartbeat has an origin, and the broker has a marker for each address that has reached it, for
each database that has used it, and for its own token. A row is ours if our broker has the markers
of its address and of its database, unless its token is that of another broker.
"""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from django.db import connections

from celery_safeguards import conf, lifecycle
from celery_safeguards.claim import Claim, Ending
from celery_safeguards.db import heartbeats, rows, schema, sql, starts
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

    def is_copied_to(self, alias: str, identity: str) -> bool:
        """Whether it names another alias, of whose database this one is then a copy."""
        if self.alias == _short(alias):
            return False
        for other in connections:
            if _short(other) == self.alias and schema.may_hold_rows(connections[other]):
                if schema.address(other) == schema.address(alias):
                    return False
                if self.database != identity:
                    return True
                # A copy of the disk has the same identity as its source.
                source = Database(other).run(schema.find)
                return source is not None and source.identity == identity
        return self.database != identity  # Its writer has other names for its databases.


class Environment:
    """Its methods that take a `Database` may wait for the broker. Never call them in a query."""

    def __init__(
        self, app: App, publisher: Publisher | None = None, *, background: bool = False
    ) -> None:
        self.namespace, self._publisher = conf.namespace(app), publisher or for_callers(app)
        self._markers, self._is_background = self._publisher.markers, background
        self._next_search: dict[str, float] = {}

    def origin(self, connection: Connection) -> str:
        """For what is written now. The next sync tells the broker of this database."""
        markers, database = self._markers, schema.require(connection).identity
        markers.add(database)
        return f"{database}:{markers.address}:{markers.token}:{_short(connection.alias)}"

    def announce(self, connection: Connection) -> None:
        """Tell the broker of a new database now, since the process may die before it publishes."""
        if self._markers.add(schema.require(connection).identity):
            self._publisher.sync_markers(FIRST_COMMIT_WAITS)

    def store(
        self,
        connection: Connection,
        new: Sequence[Row],
        before_commit: Callable[[], None] = lambda: None,
    ) -> None:
        lifecycle.store(connection, self.namespace, self.origin(connection), new, before_commit)

    def record_sent(self, connection: Connection, new: Sequence[Row]) -> None:
        lifecycle.record_sent(connection, self.namespace, self.origin(connection), new)

    def claim(self, connection: Connection, asked: Claim) -> bool:
        """Whether this delivery may start. Before `migrate` it may, and has no row."""
        header = asked.message.header
        if header.once is not None and not starts.is_first(
            connection, header.once, header.copy or 0
        ):
            return False
        origin = partial(self.origin, connection)
        return not schema.is_ready(connection) or lifecycle.claim(
            connection, self.namespace, origin, asked
        )

    def claim_and_end(self, connection: Connection, asked: Claim, ending: Ending) -> bool:
        """For a process that cannot report later. False if the task has another's claim."""
        with sql.transaction(connection):
            if (is_won := self.claim(connection, asked)) and asked.row_id is not None:
                lifecycle.report(connection, {asked.row_id: asked.id}, ending, asked.is_hidden)
        return is_won

    def owns(self, database: Database, text: str) -> bool | None:
        """Whether what has this origin is ours. None while the broker cannot be asked."""
        if not text:  # Release 0.1 wrote it.
            return True
        origin, identity = Origin.load(text), database.run(schema.require).identity
        if origin.is_copied_to(database.alias, identity):
            return False
        needed = {origin.address, origin.database} - {identity}
        if set(map(self._markers.has, {*needed, origin.token} - {""})) != {True}:
            self._publisher.sync_markers(ANSWER_WITHIN)
        if not self._markers.is_supported:  # The address has to stand in.
            return origin.address == self._markers.address
        answers = set(map(self._markers.has, needed))
        if origin.token and self._markers.is_synced:
            answers.add(self._may_be_our_token(database, text))
        return False if False in answers else None if None in answers else True

    def _may_be_our_token(self, database: Database, text: str) -> bool | None:
        """One that our broker lacks may be its own, from before it lost its data.

        It is not if a worker uses it now, or if a row was written with it after ours was made.
        """
        token, markers = Origin.load(text).token, self._markers
        if (is_there := markers.has(token)) is not False:
            return is_there
        if markers.made_at and monotonic() >= self._next_search.get(text, 0):
            if database.run(rows.any_newer, self.namespace, text, markers.made_at):
                markers.other_tokens.add(token)
            self._next_search[text] = monotonic() + SYNC_EVERY
        main = Database(background=self._is_background)
        live = main.run(heartbeats.alive, self.namespace, BROKER_ALIVE_FOR).values()
        return token not in {*markers.other_tokens, *(Origin.load(each).token for each in live)}

    def own_origins(self, database: Database) -> list[str]:
        """Of the origins that the table's rows have."""
        found = database.run(rows.origins, self.namespace)
        return [origin for origin in found if self.owns(database, origin)]

    def live_workers(self, database: Database) -> dict[int, str]:
        """The live heartbeats, with their origins, but for those known to be another's."""
        live = database.run(heartbeats.alive, self.namespace)
        others = {origin for origin in set(live.values()) if self.owns(database, origin) is False}
        return {worker: origin for worker, origin in live.items() if origin not in others}


def _short(alias: str) -> str:
    return printable(alias, MAX_ALIAS_LENGTH)
