"""Finding the queued rows, in one database, whose messages have left their queue unclaimed.

That a row is old proves nothing, since there may be a backlog. It is missing only if it is older
than the next message of its queue, is nowhere in the broker, and no worker says that it has it.
`missing` decides what follows.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from functools import partial
from time import monotonic

from django.db.models import Min, QuerySet

from celery_safeguards import conf, lifecycle
from celery_safeguards.db import heartbeats, observations, rows, schema, sql
from celery_safeguards.db.capabilities import Capabilities
from celery_safeguards.db.connections import Database
from celery_safeguards.db.observations import QueueHistory
from celery_safeguards.db.rows import FORMAT, Holder, State
from celery_safeguards.db.sql import Connection
from celery_safeguards.db.workers import Record
from celery_safeguards.models import StoredMessage
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.publisher import Publisher, address_of
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.timestamps import span
from celery_safeguards.worker import census
from celery_safeguards.worker.deaths import Watch
from celery_safeguards.worker.missing import Findings, Judge

LOOK_EVERY, LOOK_AGAIN_AFTER = 2, 0.5
#: Where each look at a queue is paid for, and no worker can be asked.
LOOK_SELDOM = 30
#: Seconds by which the order of the rows' times and that of their messages may differ.
MARGIN = 1
#: Seconds between two questions to the workers about a queue that is not known to be ours alone.
ASK_EVERY = 10
#: Seconds after a fault within which the row of a message that it lost has been written.
WRITTEN_WITHIN = 5
MAX_SUSPECTS = 20_000


class Audit:
    def __init__(
        self,
        app: App,
        alias: str,
        watch: Watch,
        environment: Environment,
        publisher: Publisher,
        on_change: Callable[[], None],
    ) -> None:
        self._app, self._watch, self._broker = app, watch, publisher
        self._environment, self._namespace = environment, environment.namespace
        self._database = Database(alias, background=True)
        self._judge = Judge(app, self._database, on_change)
        # Between a broker that is written and another that is read, a message is in neither.
        self._can_look = publisher.address == address_of(app.connection_for_write())
        self._can_ask = self._can_look and census.can_ask(app)
        self._suspects: dict[str, Set[int]] = {}
        self._searched_faults: set[str] = set()
        self._next_census = 0.0
        self._next_look: dict[str, float] = {}

    def step(self) -> float:
        """Only one process audits. Twice would do no harm."""
        if self._watch.rank > 0 or not self._database.run(schema.is_ready):
            return LOOK_AGAIN_AFTER
        self._note_workers_of_old_release()
        if self._can_look:
            self._broker.ask(
                lambda transport: transport.data_age()
            )  # Marks new data as soon as can be.
        served = {queue for each in self._live(self._watch.records) for queue in each.facts.queues}
        queues = served | set(self._database.run(rows.queues_with, self._namespace, State.QUEUED))
        histories = {queue: self._history(queue) for queue in sorted(queues)}
        now, earlier = self._database.clock(), self._suspects
        self._suspects = {q: self._suspects_in(q, history, now) for q, history in histories.items()}
        # Most are only on their way to a worker, and are claimed by the next look.
        lasting = {q: ids & earlier.get(q, set()) for q, ids in self._suspects.items()}
        lasting = {queue: ids for queue, ids in lasting.items() if ids}
        is_unsure = any(
            (queue in served and each.served_since is None) or each.may_be_shared(now)
            for queue, each in histories.items()
        )
        if lasting or (is_unsure and monotonic() >= self._next_census):
            self._examine(lasting, list(histories), now - span(MARGIN))
        has_more = any(ids - lasting.get(queue, set()) for queue, ids in self._suspects.items())
        is_full = any(len(ids) >= MAX_SUSPECTS for ids in lasting.values())
        return LOOK_AGAIN_AFTER if has_more or is_full else LOOK_EVERY

    def _history(self, queue: str) -> QueueHistory:
        return self._database.run(observations.history, self._namespace, queue)

    def _note_workers_of_old_release(self) -> None:
        main = Database(background=True)
        old = [each for each, origin in self._environment.live_workers(main).items() if not origin]
        listed = main.run(heartbeats.capabilities, old).values() if old else ()
        for queue in {queue for text in listed for queue in Capabilities.load(text).queues}:
            self._database.run(observations.note_shared, self._namespace, queue)

    def _suspects_in(self, queue: str, history: QueueHistory, now: int) -> Set[int]:
        """The rows that seem to be missing, by what is quick to find out."""
        unheld, horizon = partial(self._unheld, queue), now - span(MARGIN)
        if history.served_since is None and not history.may_be_shared(0):
            horizon = now - span(max(conf.settings().keep_for, LOOK_SELDOM))  # Nothing is known.
        oldest = self._database.run(lambda c: unheld(c).aggregate(at=Min("aged_from"))["at"])
        settled = min(oldest or now, now - span(WRITTEN_WITHIN))
        if over := [fault for fault in history.faults if fault.at < settled]:
            self._database.run(observations.close_faults, over)
        if oldest is None or oldest >= horizon:
            return set()
        is_urgent = history.faults or self._suspects.get(queue)
        if not (self._can_ask or is_urgent) and monotonic() < self._next_look.get(queue, 0):
            return set()
        self._next_look[queue] = monotonic() + LOOK_SELDOM
        horizon = min(horizon, self._sent_before_next(queue, now))
        found = (
            self._own(lambda c: unheld(c).filter(aged_from__lt=horizon))
            if oldest < horizon
            else set()
        )
        is_after_fault = any(fault.id not in self._searched_faults for fault in history.faults)
        if not (found or is_after_fault):
            return set()
        unacked = self._broker.ask(lambda transport: transport.unacked_tokens())
        if not is_after_fault:
            return found - unacked
        for tokens in sql.chunks(unacked):  # Some may be a dead worker's, and stay for an hour.
            found |= self._own(lambda c, ids=tokens: unheld(c).filter(id__in=ids))  # type: ignore[misc]
        if not found:
            self._searched_faults.update(
                f.id for f in history.faults if f.at < now - span(WRITTEN_WITHIN)
            )
        return found

    def _sent_before_next(self, queue: str, now: int) -> int:
        """A message that was sent before this instant is no longer in the queue, as it seems."""
        if not self._can_look:
            return now
        survey = self._broker.ask(lambda transport: transport.survey(queue))
        if survey.is_empty:
            return now
        tokens = survey.next_tokens or ()
        sent_at = self._database.run(
            lambda c: list(
                _table(c).filter(id__in=tokens).values_list("aged_from", "created_at", "state")
            )
        )
        if not tokens or len(sent_at) < len(tokens):
            return 0
        return min(
            at if at and state == State.QUEUED else made for at, made, state in sent_at
        ) - span(MARGIN)

    def _unheld(self, queue: str, connection: Connection) -> QuerySet[StoredMessage]:
        return _table(connection).filter(
            state=State.QUEUED, namespace=self._namespace, worker=Holder.NOBODY, queue=queue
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

    def _examine(
        self, suspects: Mapping[str, Set[int]], queues: Sequence[str], sent_before: int
    ) -> None:
        """Ask the workers, and then look again: a message may move from one to the other."""
        self._next_census = monotonic() + ASK_EVERY
        missing = {queue: ids - self._tokens_in(queue) for queue, ids in suspects.items()}
        if suspects and not any(missing.values()):
            return
        consumers = census.consumers(self._app) if self._can_ask else defaultdict(Counter)
        records = self._live(self._watch.read()[1])
        hostnames = [each.hostname for each in records if each.facts.queues]
        tokens = {token for ids in missing.values() for token in ids}
        answers = census.holdings(self._app, hostnames, tokens) if self._can_ask and tokens else {}
        for worker, held in answers.items():
            for ids in sql.chunks(held & tokens):
                self._database.run(lifecycle.hold, ids, worker)
        for queue in queues:
            ours = [each for each in records if queue in each.facts.queues]
            self._note_consumers(queue, ours, consumers[queue])
            if ids := missing.get(queue, set()).difference(*answers.values()):  # type: ignore[attr-defined]
                is_complete = all(each.id in answers for each in ours)
                self._decide(queue, ids, sent_before, is_complete)

    def _note_consumers(self, queue: str, ours: Sequence[Record], answered: Counter[str]) -> None:
        count = (
            self._broker.ask(lambda transport: transport.survey(queue)).consumers
            if self._can_ask
            else 0
        )
        if answered - Counter(each.hostname for each in ours) or count > len(ours):
            self._database.run(observations.note_shared, self._namespace, queue)
        if ours:
            self._database.run(observations.note_served, self._namespace, queue)

    def _decide(self, queue: str, ids: Set[int], sent_before: int, is_complete: bool) -> None:
        history, now = self._history(queue), self._database.clock()
        sent_before = min(sent_before, self._sent_before_next(queue, now))
        ids = ids - self._tokens_in(queue)
        unacked = ids & self._broker.ask(lambda transport: transport.unacked_tokens())
        if history.faults and not history.may_be_shared(now):
            self._broker.ask(lambda transport: transport.restore(unacked))
        self._searched_faults.update(fault.id for fault in history.faults)
        data_age = (
            self._broker.ask(lambda transport: transport.data_age()) if self._can_look else None
        )
        emptied_at = 0 if data_age is None else now - span(data_age)
        findings = Findings(queue, history, sent_before, emptied_at, self._can_ask, is_complete)
        self._judge.decide(sorted(ids - unacked), findings)

    def _tokens_in(self, queue: str) -> Set[int]:
        return self._broker.ask(lambda transport: transport.tokens_in(queue))

    @staticmethod
    def _live(records: Sequence[Record]) -> list[Record]:
        return [record for record in records if record.died_at is None]


def _table(connection: Connection) -> QuerySet[StoredMessage]:
    return StoredMessage.objects.using(connection.alias)
