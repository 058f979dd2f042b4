"""The quick part of an audit: which of a queue's rows seem to have no message in the broker."""

from collections.abc import Callable, Collection, Iterable, Set
from functools import partial
from math import inf
from operator import methodcaller
from time import monotonic
from typing import Any

from django.db.models import Min, Q, QuerySet

from celery_safeguards import conf
from celery_safeguards.db import observations, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.db.observations import QueueHistory
from celery_safeguards.db.rows import FORMAT, Holder, State
from celery_safeguards.db.sql import Connection
from celery_safeguards.models import Observation, StoredMessage, has_state
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.publisher import Publisher
from celery_safeguards.relay.transport import Loss, Survey
from celery_safeguards.utils.timestamps import SECOND, span

#: Seconds by which the order of the rows' times and that of their messages may differ.
MARGIN = 1
#: Seconds between two looks at a queue where no worker can be asked. SQS charges for each.
LOOK_SELDOM = 30
#: Seconds after a fault within which the row of a message that it lost has been written.
WRITTEN_WITHIN = 5
#: The same for a row whose note was late, or that a worker still seemed to have.
LET_GO_WITHIN = 30
RECENT_LOSS = 10
MAX_SUSPECTS = 20_000

_IS_QUEUED = Q(state=State.QUEUED)


class Broker:
    """What a `Transport` can tell, on a publisher's connection."""

    def __init__(self, publisher: Publisher, can_look: bool) -> None:
        self._publisher, self._can_look = publisher, can_look

    def _ask(self, question: str, *arguments: object) -> Any:
        return self._publisher.ask(methodcaller(question, *arguments))

    def survey(self, queue: str) -> Survey:
        return self._ask("survey", queue) if self._can_look else Survey(is_empty=True)

    def tokens_in(self, queue: str) -> set[int]:
        return set(self._ask("tokens_in", queue))

    def unacked_tokens(self) -> set[int]:
        return set(self._ask("unacked_tokens"))

    def restore(self, tokens: Set[int]) -> None:
        self._ask("restore", tokens)

    def is_being_swept(self, namespace: str) -> bool:
        return bool(self._ask("is_being_swept", namespace))

    def losses(self) -> list[Loss]:
        losses: list[Loss] = self._ask("losses") if self._can_look else []
        # Or others take our token for another broker's.
        if losses and losses[-1].latest_ago < RECENT_LOSS:
            self._publisher.require_markers()
        return losses


class Suspects:
    def __init__(
        self, database: Database, environment: Environment, broker: Broker, is_cheap: bool
    ) -> None:
        self._database, self._environment = database, environment
        self._broker, self._is_cheap = broker, is_cheap
        #: By fault: when the broker's unacked messages were last looked through for it.
        self._searched_at: dict[str, float] = {}
        self._rests_since: dict[str, float] = {}

    def find(self, queue: str, history: QueueHistory, now: int, lost_ago: float) -> set[int]:
        """`lost_ago` is the seconds since the broker was last found to have lost data."""
        oldest = self._database.run(self._oldest, queue)
        settled = min(oldest or now, now - span(LET_GO_WITHIN))
        if over := [fault for fault in history.faults if fault.at < settled]:
            self._database.run(observations.close_faults, over)
        horizon = now - span(MARGIN)
        if history.served_since is None and history.shared_at is None:  # Its worker may yet come.
            horizon = now - span(max(conf.settings().keep_for, LOOK_SELDOM))
        if oldest is None or oldest >= horizon:
            return set()
        if not self._is_time_to_look(queue, history, lost_ago):
            return set()
        horizon, found = min(horizon, self.left_before(queue, now)), set()
        # Sweeps may follow each other without a gap, and must not hold up a recovery.
        may_be_lost = now - oldest > lost_ago * SECOND
        namespace = self._environment.namespace
        if oldest < horizon and (may_be_lost or not self._broker.is_being_swept(namespace)):
            found = self._own(partial(self._unheld, queue, Q(_IS_QUEUED, aged_from__lt=horizon)))
        if not (found or self._is_cheap):
            self.rest(queue)
        if not self._needs_search(history):
            return found and found - self._broker.unacked_tokens()
        # A dead worker's would stay there until the visibility timeout.
        for tokens in sql.chunks(self._broker.unacked_tokens()):
            found |= self._own(
                partial(self._unheld, queue, Q(has_state(State.QUEUED), id__in=tokens))
            )
        if not found:
            over = [each for each in history.faults if each.at < now - span(WRITTEN_WITHIN)]
            self.note_searched(over)
        return found

    def note_searched(self, faults: Iterable[Observation]) -> None:
        self._searched_at.update({fault.id: monotonic() for fault in faults})

    def _needs_search(self, history: QueueHistory) -> bool:
        """Again and again while a fault is open: the note that a row is queued may come late."""
        since = monotonic() - LOOK_SELDOM
        self._searched_at = {key: at for key, at in self._searched_at.items() if at > since}
        return any(fault.id not in self._searched_at for fault in history.faults)

    def rest(self, queue: str) -> None:
        """Leave it alone for a while, unless there is a new fault."""
        self._rests_since[queue] = monotonic()

    def left_before(self, queue: str, now: int) -> int:
        """A message that was sent before this instant is no longer in the queue, as it seems."""
        survey = self._broker.survey(queue)
        if survey.is_empty:
            return now
        tokens = survey.next_tokens or ()
        sent_at = self._database.run(_sent_at, tokens)
        return min(sent_at) - span(MARGIN) if tokens and len(sent_at) == len(tokens) else 0

    def _is_time_to_look(self, queue: str, history: QueueHistory, lost_ago: float) -> bool:
        rested_for = monotonic() - self._rests_since.get(queue, -inf)
        return self._needs_search(history) or rested_for >= min(LOOK_SELDOM, lost_ago)

    def _oldest(self, connection: Connection, queue: str) -> int | None:
        queued = self._unheld(queue, _IS_QUEUED, connection)
        oldest: int | None = queued.aggregate(at=Min("aged_from"))["at"]
        return oldest

    def _unheld(self, queue: str, which: Q, connection: Connection) -> QuerySet[StoredMessage]:
        return StoredMessage.objects.using(connection.alias).filter(
            which, namespace=self._environment.namespace, worker=Holder.NOBODY, queue=queue
        )

    def _own(self, query: Callable[[Connection], QuerySet[StoredMessage]]) -> set[int]:
        """The oldest of these rows, without those of another environment."""
        others: list[str] = []

        def oldest(connection: Connection) -> list[tuple[int, str]]:
            found = query(connection).filter(format__lte=FORMAT).exclude(origin__in=others)
            return list(found.order_by("aged_from").values_list("id", "origin")[:MAX_SUSPECTS])

        while True:
            found = self._database.run(oldest)
            origins = {origin for _, origin in found}
            if not (new := [o for o in origins if not self._environment.owns(self._database, o)]):
                return {row_id for row_id, _ in found}
            others += new


def _sent_at(connection: Connection, ids: Collection[int]) -> list[int]:
    """The message of one that has started is a copy, or was put back. It is as old as its row."""
    found = StoredMessage.objects.using(connection.alias).filter(id__in=ids)
    times = found.values_list("state", "started_at", "aged_from", "created_at")
    return [
        (state == State.QUEUED and not started_at and aged_from) or created_at
        for state, started_at, aged_from, created_at in times
    ]
