"""What a worker keeps from its start to its exit, through every reconnect to the broker."""

from collections.abc import Callable, Collection
from contextlib import suppress
from time import monotonic, sleep

import kombu

from celery_safeguards import conf
from celery_safeguards.claim import Claim, Ending
from celery_safeguards.compat import consumer as compat
from celery_safeguards.compat import pipes, pool
from celery_safeguards.db.rows import Holder, IfLost, State
from celery_safeguards.db.workers import Facts
from celery_safeguards.message import Message
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils.protocols import Consumer, Task
from celery_safeguards.utils.text import printable
from celery_safeguards.utils.threads import Job
from celery_safeguards.worker.deliveries import Deliveries, Delivery
from celery_safeguards.worker.presence import Presence
from celery_safeguards.worker.reporter import Reporter

#: Seconds for which a start waits for its record, or the others would take it for a stock worker.
RECORD_WITHIN = 1
#: Seconds that an exit waits for the database, at each of its two steps.
REPORT_WITHIN = 3
#: Seconds after an outage within which each worker has recorded what it ran meanwhile.
CATCH_UP_WITHIN = 4


class Tracker:
    def __init__(self, consumer: Consumer) -> None:
        self._consumer, self._is_stopping = consumer, False
        self._has_abandoned = self._is_reconnecting = False
        self._queues: list[str] = []
        self._concurrency = 1
        self._reporters: dict[str, Reporter] = {}
        self._environment: Environment | None = None
        self._on_change: Callable[[], None] = lambda: None
        self.presence = Presence(consumer.app, consumer.hostname, self._facts)
        self.deliveries = Deliveries(self._on_receipt, self._on_end, self._is_catching_up)
        pool.wrap_apply_async(consumer, self.deliveries.apply_async)
        pool.keep_through_reconnects(consumer)

    def start(self, environment: Environment, on_change: Callable[[], None]) -> None:
        """Called again after each reconnect."""
        self._on_change, self._is_reconnecting = on_change, False
        if self._environment is None:
            self._environment = environment
            pipes.resume_reads_after_reconnects(self._consumer)
            self.presence.start(environment, on_broker=True)
            self._reporter(conf.settings().database)
            _wait(lambda: self.presence.is_recorded or self.presence.troubled_at > 0, RECORD_WITHIN)

    def receive(self, delivery: kombu.Message, message: Message, task: Task | None) -> Delivery:
        if (delivery.delivery_info or {}).get("redelivered"):
            message.header.resent = True
        claim = Claim(
            message,
            worker=self.presence.id,
            hostname=self._consumer.hostname,
            if_lost=IfLost.FAIL if task and not task.acks_late else IfLost.RESTART,
            may_be_copy=bool(message.header.resent),
            was_rejected=bool(task and task.acks_late) and compat.may_be_rejected(delivery),
        )
        return self.deliveries.receive(delivery, claim)

    def holds(self, tokens: Collection[int]) -> list[int]:
        """Those that it has, or has ended and not yet recorded. From memory alone."""
        ours = {delivery.claim.message.header.token for delivery in self.deliveries.held()}
        for reporter in list(self._reporters.values()):
            ours |= reporter.unwritten()
        return [token for token in tokens if token in ours]

    def on_lost_connection(self) -> None:
        self._is_reconnecting = True
        self._let_go(Holder.DISCONNECTED, self._facts().queues)

    def stop(self, settle: Callable[[], None]) -> bool:
        """Once the pool has stopped. `settle` sees to what was cut off. False if out of time."""
        self._is_stopping = True
        self._let_go(Holder.NOBODY, [])
        has_none_left = self.deliveries.end_cut_off()
        reporters = list(self._reporters.values())
        for reporter in reporters:
            reporter.finish()
        is_reported = _wait(lambda: all(each.is_done for each in reporters), REPORT_WITHIN)
        for reporter in reporters:
            reporter.thread.stop()

        def leave() -> None:
            with suppress(Exception):  # Another worker does what is left.
                self.presence.leave(is_for_good=has_none_left and is_reported)
                if self._has_abandoned:
                    settle()

        return Job(leave).start().wait(REPORT_WITHIN if is_reported else 0)

    def _let_go(self, holder: int, cut_from: list[str]) -> None:
        dropped = self.deliveries.drop_unstarted()
        for alias, reporter in list(self._reporters.items()):
            claims = [claim for claim in dropped if claim.alias == alias]
            if claims or cut_from:
                reporter.add_dropped(claims, holder, cut_from)

    def _facts(self) -> Facts:
        consumer = self._consumer
        if tasks := consumer.task_consumer:  # It has none while it reconnects.
            self._queues = sorted(printable(queue.name) for queue in tasks.queues) or self._queues
        with suppress(AttributeError):  # A prefork pool that has stopped has no size.
            self._concurrency = int(consumer.pool.num_processes or 1)
        return Facts(
            self._queues,
            concurrency=self._concurrency,
            prefetch=compat.configured_prefetch(consumer),
            is_stopping=self._is_stopping or pool.is_shutting_down(),
            is_reconnecting=self._is_reconnecting,
            can_be_asked=bool(consumer.app.conf.worker_enable_remote_control),
            unacked_key=conf.unacked_key(consumer.app),
        )

    def _is_catching_up(self) -> bool:
        return monotonic() - self.presence.database_failed_at < CATCH_UP_WITHIN

    def _on_receipt(self, delivery: Delivery) -> None:
        self._reporter(delivery.claim.alias).add_receipt(delivery)

    def _on_end(self, claim: Claim, ending: Ending) -> None:
        self._has_abandoned |= ending.state == State.RUNNING
        self._reporter(claim.alias).add_ending(claim, ending)

    def _reporter(self, alias: str) -> Reporter:
        """One for each database, so that one that hangs holds up no other."""
        if alias not in self._reporters:
            assert self._environment is not None
            self._reporters[alias] = reporter = Reporter(
                self._consumer.app,
                alias,
                self.presence.id,
                self._environment,
                self.deliveries,
                lambda: self._on_change(),
                is_amqp=compat.is_amqp(self._consumer),
            )
            reporter.thread.start()
        return self._reporters[alias]


def _wait(condition: Callable[[], bool], timeout: float) -> bool:
    deadline = monotonic() + timeout
    while not condition() and monotonic() < deadline:
        sleep(0.005)
    return condition()
