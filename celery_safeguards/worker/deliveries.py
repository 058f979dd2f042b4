"""The tracked messages that a worker has, from their receipt to their end. This never queries."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any
from weakref import ReferenceType, WeakValueDictionary, ref

import kombu
from billiard.exceptions import Terminated  # type: ignore[import-untyped]
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.signals import task_received, task_retry, task_revoked

from celery_safeguards.claim import RELEASED, Claim, Ending
from celery_safeguards.compat import pool as compat
from celery_safeguards.compat.patches import Method
from celery_safeguards.db.rows import IfLost, State
from celery_safeguards.lifecycle import EXPIRED, REVOKED_BY_ID
from celery_safeguards.message import Message
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import Args, Kwargs, Request, WorkerRequest
from celery_safeguards.utils.text import describe
from celery_safeguards.worker import start

CUT_OFF = Ending(State.RUNNING, "its worker cut it off, at a shutdown or for a lost connection")
POOL_DIED = "its pool process died"
TIMED_OUT = Ending(State.ERRORED, "it passed its hard time limit")

_ATTRIBUTE, _UNTRACKED = "safeguards_delivery", "safeguards_message"


def attach(delivery: kombu.Message, message: Message) -> None:
    """The pool gets this untracked message as it came, in case it has to store it."""
    vars(delivery)[_UNTRACKED] = message


@dataclass(eq=False)
class Delivery:
    claim: Claim
    #: The message owns this object, which so goes if Celery drops that.
    message: ReferenceType[kombu.Message]
    #: The one thing that a message shares with the request that signals carry.
    properties: object
    #: Celery's, once it is in the pool.
    request: Callable[[], WorkerRequest | None] = lambda: None
    is_in_pool: bool = False
    is_accepted: bool = False
    #: When it was given to the pool, on the monotonic clock.
    pooled_at: float = 0
    #: Whether Celery has given it back to the broker, or has lost its connection.
    is_requeued: bool = False
    is_dropped: bool = False
    has_ended: bool = False

    @property
    def is_held(self) -> bool:
        """Whether this worker has it, started or not."""
        if self.has_ended or self.is_accepted:
            return not self.has_ended
        message = self.message()
        return not (self.is_dropped or message is None or message.acknowledged)


class Deliveries:
    def __init__(
        self,
        on_receipt: Callable[[Delivery], None],
        on_end: Callable[[Claim, Ending], None],
        is_catching_up: Callable[[], bool],
    ) -> None:
        """`is_catching_up` says whether tasks that ran in an outage may be unrecorded still."""
        self._is_catching_up = is_catching_up
        self._on_receipt, self._on_end = on_receipt, on_end
        self._open: WeakValueDictionary[int, Delivery] = WeakValueDictionary()
        self._has_seen_copy = False
        self._entering_pool: list[None] = []
        task_revoked.connect(self._on_revoked)
        task_retry.connect(self._on_retry)

    def receive(self, message: kombu.Message, claim: Claim) -> Delivery:
        delivery = Delivery(claim, ref(message), message.properties)
        vars(message)[_ATTRIBUTE] = self._open[id(message.properties)] = delivery
        if claim.may_be_copy and not self._has_seen_copy:
            self._has_seen_copy = True
            task_received.connect(self._leave_expiry_to_pool)
        self._on_receipt(delivery)
        return delivery

    def end(self, delivery: Delivery, ending: Ending | None) -> None:
        """Celery may report one end in several ways, and the first counts."""
        if not delivery.has_ended:
            if ending:  # First, so that its claim is never in neither place.
                self._on_end(delivery.claim, ending)
            delivery.has_ended = True
            self._open.pop(id(delivery.properties), None)

    def held(self) -> list[Delivery]:
        """Any thread may call this."""
        return [delivery for delivery in self._all() if delivery.is_held]

    def in_pool(self) -> list[Delivery]:
        """Also those that are dropped, as one that a pool process has may start all the same."""
        return [delivery for delivery in self._all() if delivery.is_in_pool]

    def _all(self) -> list[Delivery]:
        return [delivery for reference in self._open.valuerefs() if (delivery := reference())]

    def drop_unstarted(self) -> list[Claim]:
        """The connection that they came on has ended, and Celery forgets them."""
        dropped = [delivery for delivery in self.held() if not delivery.is_accepted]
        for delivery in dropped:
            delivery.is_dropped = True
        return [delivery.claim for delivery in dropped]

    def end_cut_off(self) -> bool:
        """Once the pool has stopped. False if a thread or a process may still be running one."""
        for delivery in self.held():
            if not (compat.has_pool_processes() or delivery.claim.id in start.running_here):
                self.end(delivery, CUT_OFF)
        return not self.held()

    @property
    def is_behind(self) -> bool:
        """A full pool of greenlets blocks the consumer, and messages then wait in its socket."""
        return bool(self._entering_pool)

    def apply_async(self, stock: Method, /, *args: Any, **options: Any) -> object:
        """The pool's method."""
        self._entering_pool.append(None)  # Not a counter, as timers call this from other threads.
        try:
            return self._apply_async(stock, *args, **options)
        finally:
            self._entering_pool.pop()

    def _apply_async(
        self,
        stock: Method,
        /,
        target: Callable[..., object],
        args: Args | None = None,
        kwargs: Kwargs | None = None,
        **options: Any,
    ) -> object:
        """A tracked task goes through `start.run`, and its end through here."""
        request = compat.request_of(options.get("callback"))
        received = getattr(request, "message", None)
        if message := getattr(received, _UNTRACKED, None):
            return stock(start.run_untracked, (target, message, *(args or ())), kwargs, **options)
        delivery = getattr(received, _ATTRIBUTE, None)
        if request is None or delivery is None or delivery.has_ended:
            return stock(target, args, kwargs, **options)
        delivery.is_in_pool, delivery.pooled_at, claim = True, monotonic(), delivery.claim
        claim.is_too_early = (
            claim.may_be_copy and not claim.needs_database and self._is_catching_up()
        )
        request.on_reject = partial(_note_rejection, delivery, request.on_reject)
        options.update(
            accept_callback=partial(self._on_accepted, delivery, options["accept_callback"]),
            callback=partial(self._on_return, delivery, options["callback"]),
            error_callback=partial(self._on_error, delivery, request, options["error_callback"]),
            timeout_callback=partial(self._on_timeout, delivery, options["timeout_callback"]),
        )
        delivery.request = ref(request)
        return stock(start.run, (target, claim, *(args or ())), kwargs, **options)

    def _on_accepted(
        self, delivery: Delivery, stock: Method, *args: object, **kw: object
    ) -> object:
        delivery.is_accepted = True
        try:
            return stock(*args, **kw)
        except NotImplementedError:  # It was to be terminated, which this pool does by failing.
            self.end(delivery, Ending(State.REVOKED, REVOKED_BY_ID.reason))
            raise
        except Exception as error:
            # In a thread, the ack may fail after a reconnect. The pool would drop the task unseen.
            template = "Celery could not acknowledge a task (%s). It starts all the same."
            log.once(logging.WARNING, "early ack", template, describe(error))
            return None

    def _on_return(
        self, delivery: Delivery, stock: Method, outcome: object, **kw: object
    ) -> object:
        if not isinstance(outcome, start.Outcome):
            self.end(delivery, _ending_in_thread(delivery, outcome))
            return stock(outcome, **kw)
        delivery.claim.row_id, delivery.claim.next_tries = outcome.row_id, outcome.next_tries
        self.end(delivery, outcome.ending)
        if outcome.result:
            return stock(outcome.result, **kw)
        stock(compat.ignored(), **kw)
        for other in self.in_pool():
            is_same = other.claim.message.task_id == delivery.claim.message.task_id
            if is_same and (request := other.request()):
                compat.make_findable(request)
        return None

    def _on_error(
        self, delivery: Delivery, request: WorkerRequest, stock: Method, info: object, **kw: object
    ) -> object:
        try:
            return stock(info, **kw)
        finally:
            self.end(delivery, _ending_in_main(delivery, request, compat.exception_of(info)))

    def _on_timeout(self, delivery: Delivery, stock: Method, soft: bool, timeout: float) -> object:
        try:
            return stock(soft, timeout)
        finally:
            if not soft:
                self.end(delivery, RELEASED if delivery.is_requeued else TIMED_OUT)

    def _on_revoked(self, request: Request, terminated: bool, expired: bool, **_: object) -> None:
        delivery = self._open.get(id(request.get("properties")))
        if delivery and (terminated or not delivery.is_in_pool):
            delivery.claim.was_skipped_by_celery = not terminated
            reason = (EXPIRED if expired else REVOKED_BY_ID).reason
            self.end(delivery, Ending(State.REVOKED, reason))

    def _on_retry(self, request: Request, reason: object = None, **_: object) -> None:
        """With `retry_on_worker_lost`, this process sends the next try."""
        delivery = self._open.get(id(request.get("properties")))
        if delivery and isinstance(getattr(reason, "exc", None), WorkerLostError):
            self.end(delivery, Ending(State.PASSED, f"it was retried after {POOL_DIED}"))

    def _leave_expiry_to_pool(self, request: WorkerRequest, **_: object) -> None:
        """Celery would store REVOKED over the result of a copy that has run."""
        delivery = getattr(request.message, _ATTRIBUTE, None)
        if delivery and delivery.claim.may_be_copy:
            request.expires = None


def _note_rejection(
    delivery: Delivery, stock: Method, logger: object, errors: object, requeue: bool
) -> object:
    delivery.is_requeued = requeue
    return stock(logger, errors, requeue)


def _ending_in_thread(delivery: Delivery, outcome: object) -> Ending:
    """For what is not an `Exception`, such a pool gives a lost worker, or an empty result."""
    raised = None if isinstance(outcome, tuple) else compat.exception_of(outcome).__context__
    if raised is None or type(raised).__name__ == "GreenletExit" or compat.is_shutting_down():
        return CUT_OFF._replace(is_restart=not compat.is_shutting_down())
    return start.ending_of(raised, delivery.claim)


def _ending_in_main(delivery: Delivery, request: WorkerRequest, error: BaseException) -> Ending:
    """The pool has no outcome to give, and Celery has just applied its own options."""
    if compat.was_cancelled(request) or isinstance(error, Terminated):
        return CUT_OFF
    if isinstance(error, WorkerLostError | SystemExit | KeyboardInterrupt):
        if delivery.is_requeued:
            return Ending(State.QUEUED, POOL_DIED, is_restart=not compat.is_shutting_down())
        return Ending(State.RUNNING, POOL_DIED, if_lost=IfLost.RECORD)
    if delivery.is_requeued:
        return RELEASED
    if isinstance(error, TimeLimitExceeded):
        return TIMED_OUT
    return start.ending_of(error, delivery.claim)
