"""Finding the queued rows, in one database, whose messages have left their queue unclaimed.

That a row is old proves nothing, since there may be a backlog. It is missing only if it is older
than the next message of its queue, is nowhere in the broker, and no worker says that it has it.
`suspects` finds the likely ones, and `missing` decides what follows.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from math import inf
from time import monotonic

from celery_safeguards import lifecycle
from celery_safeguards.db import observations, rows, schema, sql
from celery_safeguards.db.capabilities import WorkerRegistry
from celery_safeguards.db.connections import Database
from celery_safeguards.db.observations import QueueHistory
from celery_safeguards.db.rows import State
from celery_safeguards.db.workers import Record
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.relay.publisher import Publisher, address_of
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.timestamps import span
from celery_safeguards.worker import census
from celery_safeguards.worker.deaths import Watch
from celery_safeguards.worker.lost_chords import LostChords
from celery_safeguards.worker.missing import Findings, Judge
from celery_safeguards.worker.suspects import MARGIN, MAX_SUSPECTS, Broker, Suspects

LOOK_EVERY, LOOK_AGAIN_AFTER = 2, 0.5
#: Seconds between two questions to the workers about a queue that is not known to be ours alone.
ASK_EVERY = 10
#: Seconds for which RabbitMQ may count the consumer of a connection that died in silence.
LINGERS_FOR = 180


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
        self._app, self._watch = app, watch
        self._environment, self._namespace = environment, environment.namespace
        self._database = Database(alias, background=True)
        # Between a broker that is written and another that is read, a message is in neither.
        can_look = publisher.address == address_of(app.connection_for_write())
        self._broker, self._can_ask = Broker(publisher, can_look), can_look and census.can_ask(app)
        self._suspects = Suspects(self._database, environment, self._broker, self._can_ask)
        self._judge = Judge(app, self._database, on_change)
        self._lost_chords = LostChords(app, self._database, environment)
        self._of_old_release = WorkerRegistry()
        self._last_found: dict[str, set[int]] = {}
        #: The faults that were known at the last look, and at the last two.
        self._last_faults: set[str] = set()
        self._lasting_faults: set[str] = set()
        self._next_census = self._next_review = 0.0

    def step(self) -> float:
        """Only one process audits. Twice would do no harm."""
        if self._watch.rank > 0 or not self._database.run(schema.is_ready):
            return LOOK_AGAIN_AFTER
        self._note_workers_of_old_release()
        lost_ago = self._lost_ago()
        if self._lost_chords.is_due(lost_ago):
            self._lost_chords.check(self._database.clock(), self._lost_ago())
        served = {queue for each in _live(self._watch.records) for queue in each.facts.queues}
        queued = self._database.run(rows.queues_with, self._namespace, State.QUEUED)
        histories = self._database.run(observations.histories, self._namespace, {*served, *queued})
        now = self._database.clock()
        found = {q: self._suspects.find(q, histories[q], now, lost_ago) for q in queued}
        # Most are only on their way to a worker, and are claimed by the next look.
        lasting = {queue: ids & self._last_found.get(queue, set()) for queue, ids in found.items()}
        faults = {fault.id for history in histories.values() for fault in history.faults}
        self._lasting_faults = faults & self._last_faults
        self._last_found, self._last_faults = found, faults
        is_new = any(histories[queue].served_since is None for queue in served)
        is_due = monotonic() >= self._next_census
        is_shared = any(each.may_be_shared(now) for each in histories.values())
        if any(lasting.values()) or (is_due and (is_new or is_shared)):
            suspects = {queue: ids for queue, ids in lasting.items() if ids}
            self._examine(suspects, histories, now - span(MARGIN))
        if monotonic() >= self._next_review:
            self._judge.withdraw_false_alarms(histories, now)
            self._next_review = monotonic() + ASK_EVERY
        has_more = any(ids != lasting[q] or len(ids) >= MAX_SUSPECTS for q, ids in found.items())
        return LOOK_AGAIN_AFTER if has_more else LOOK_EVERY

    def _lost_ago(self) -> float:
        """After a loss, this also marks from when on the data are whole."""
        return min((loss.latest_ago for loss in self._broker.losses()), default=inf)

    def _history(self, queue: str) -> QueueHistory:
        return self._database.run(observations.history, self._namespace, queue)

    def _note_workers_of_old_release(self) -> None:
        main = Database(background=True)
        old = [each for each, origin in self._environment.live_workers(main).items() if not origin]
        main.run(self._of_old_release.refresh, old)
        for queue in {queue for each in self._of_old_release.all() for queue in each.queues}:
            self._database.run(observations.note_shared, self._namespace, queue)

    def _examine(
        self,
        suspects: Mapping[str, set[int]],
        histories: Mapping[str, QueueHistory],
        sent_before: int,
    ) -> None:
        """Ask the workers, and then look again: a message may move from one to the other."""
        missing = {queue: ids - self._broker.tokens_in(queue) for queue, ids in suspects.items()}
        for queue, ids in missing.items():
            if not (ids and self._can_ask):  # Reading a long queue is slow.
                self._suspects.rest(queue)
        if suspects and not any(missing.values()):
            return
        asked_at, self._next_census = self._database.clock(), monotonic() + ASK_EVERY
        before = _live(self._watch.read()[1])
        consumers = census.consumers(self._app) if self._can_ask else defaultdict(Counter)
        counts = {q: self._broker.survey(q).consumers if self._can_ask else 0 for q in histories}
        records = _live(self._watch.read()[1])
        # One that answers or is counted may have just come, or may leave a moment later.
        known = {each.id: each for each in (*before, *records)}.values()
        hostnames = [each.hostname for each in records if each.facts.queues]
        tokens = {token for ids in missing.values() for token in ids}
        answers = census.holdings(self._app, hostnames, tokens) if self._can_ask and tokens else {}
        certain = {worker for worker, answer in answers.items() if not answer.is_behind}
        for worker, (held, _) in answers.items():
            for some in sql.chunks(held & tokens):
                self._database.run(lifecycle.hold, some, worker)
        for queue, history in histories.items():
            ours = [each for each in records if queue in each.facts.queues]
            names = Counter(each.hostname for each in known if queue in each.facts.queues)
            has_more = counts[queue] > names.total()
            may_be_ours = has_more and self._may_have_lingering_consumer(queue)
            if consumers[queue] - names or (has_more and not may_be_ours):
                self._database.run(observations.note_shared, self._namespace, queue)
            if ours and history.served_since is None:
                self._database.run(observations.note_served, self._namespace, queue, asked_at)
            if ids := missing.get(queue, set()).difference(
                *(each.tokens for each in answers.values())
            ):
                is_complete = all(each.id in certain for each in ours) and not may_be_ours
                can_ask = self._can_ask and all(each.facts.can_be_asked for each in ours)
                self._decide(queue, ids, sent_before, can_ask, is_complete)

    def _may_have_lingering_consumer(self, queue: str) -> bool:
        """Taken for another's, it would make each missing task count as handed off."""
        history, now = self._history(queue), self._database.clock()
        ended_at = max(history.cut_at, _last_death(self._watch.read()[1], queue))
        return now - ended_at < span(LINGERS_FOR) and not history.may_be_shared(now)

    def _decide(
        self, queue: str, ids: Set[int], sent_before: int, can_ask: bool, is_complete: bool
    ) -> None:
        history, now = self._history(queue), self._database.clock()
        losses = self._broker.losses()
        sent_before = min(sent_before, self._suspects.left_before(queue, now))
        ids -= self._broker.tokens_in(queue)
        unacked = ids & self._broker.unacked_tokens()
        is_being_swept = self._broker.is_being_swept(self._namespace)
        # What a newer fault has left unacked is not among these ids, so it must not be used up.
        searched = [fault for fault in history.faults if fault.id in self._lasting_faults]
        is_complete &= searched == history.faults
        if not is_being_swept:
            if unacked and history.faults and not history.may_be_shared(now):
                self._broker.restore(unacked)
            self._suspects.note_searched(searched)
        # The broker read its clock after we did. A late end would repeat a task sent just after.
        lost = [range(now - span(since + MARGIN), now - span(until)) for since, until in losses]
        died_at = _last_death(self._watch.records, queue)
        findings = Findings(queue, history, sent_before, lost, can_ask, is_complete, died_at)
        self._judge.decide(sorted(ids - unacked), findings, is_being_swept)


def _live(records: Sequence[Record]) -> list[Record]:
    return [record for record in records if record.died_at is None]


def _last_death(records: Sequence[Record], queue: str) -> int:
    return max((each.died_at or 0 for each in records if queue in each.facts.queues), default=0)
