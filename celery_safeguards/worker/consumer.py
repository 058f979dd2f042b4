"""The consumer hook: it sorts messages into those that Celery can run and those that we keep."""

import json
import re
from collections.abc import Callable, Mapping, MutableMapping
from time import time
from typing import Any, TypeAlias

import kombu
from celery.exceptions import NotRegistered
from kombu.exceptions import ContentDisallowed, DecodeError

from celery_safeguards import conf, routing
from celery_safeguards.canvas import MAPS
from celery_safeguards.claim import Ending, give_token
from celery_safeguards.compat import consumer as compat
from celery_safeguards.db.capabilities import (
    call_signature,
    failures_in,
    is_undecoded,
    undecoded_call,
)
from celery_safeguards.db.rows import State
from celery_safeguards.lifecycle import EXPIRED, REVOKED_BY_ID, Skipped
from celery_safeguards.message import HEADER, JSON, PICKLE, Message, accepted_content, epoch_seconds
from celery_safeguards.policy import policy_of, scopes_of
from celery_safeguards.utils import log
from celery_safeguards.utils.protocols import App, Args, Consumer, Kwargs
from celery_safeguards.utils.text import digest, printable
from celery_safeguards.worker import deliveries
from celery_safeguards.worker.backlog import FarOff, KeptMessage, Problem
from celery_safeguards.worker.capabilities import OwnCapabilities, argument_check, has_own_hooks
from celery_safeguards.worker.deliveries import Delivery
from celery_safeguards.worker.keywords import callers_keywords
from celery_safeguards.worker.parking import Parker
from celery_safeguards.worker.tracking import Tracker

RETIRED = Skipped("retired", "its name is listed in RETIRED")
UNFOLLOWED = Ending(State.PASSED, "it is a broadcast, or its task reads its own messages")

#: How pickle names a module or an attribute that it lacks. Python 3.14 has other words for it.
_MISSING_IN_PICKLE = re.compile(
    r"No module named '[\w.]+'"
    r"|Can't get attribute '[\w.]+'(?= on <module)"
    r"|Can't resolve path '[\w.]+'(?= on module)"
    r"|module '[\w.]+' has no attribute '\w+'"
)

#: A task's name, id and options: a message's headers, or under protocol 1 its body.
Fields: TypeAlias = MutableMapping[str, Any]


class Malformed(Exception):
    """No worker could run the message, and Celery has its own way with those."""


class ConsumerHook:
    def __init__(
        self,
        consumer: Consumer,
        run: compat.StockHandler,
        tracker: Tracker,
        parker: Parker,
        own: OwnCapabilities,
        requeue_later: Callable[[kombu.Message], None],
    ) -> None:
        self._app, self._known = consumer.app, consumer.strategies
        self._task_consumer = consumer.task_consumer
        self._run, self._tracker, self._parker, self._own = run, tracker, parker, own
        self._requeue_later, self._hold_after = requeue_later, conf.hold_after(consumer.app)
        self._queues: dict[str, kombu.Queue] = {}
        self._renamed, self._retired = conf.settings().renamed, conf.settings().retired
        self._accept = accepted_content(consumer.app, data_only=False)
        self._is_amqp = compat.is_amqp(consumer)
        self._checks: dict[str, Callable[..., object] | None] = {}

    def on_message(self, delivery: kombu.Message, queue: str) -> None:
        """Keep the message, or hand it to Celery.

        Celery throws away what it cannot run. So after an error of ours, the message goes back on
        its queue.
        """
        try:
            fields = _read_fields(delivery)
            problem: Problem | None = self._problem_with(delivery, fields)
            tracked = self._track(delivery, fields, queue)
            problem = problem or _ended_copy(tracked) or self._far_off(fields)
            if problem and (kept := self._to_keep(delivery, fields, queue, problem)):
                kept.tracked = tracked
                self._parker.keep(kept)
                return
            if tracked is None and self._may_be_paused(fields["task"]):
                deliveries.attach(delivery, self._received(delivery, fields, queue))
        except Malformed:
            pass
        except Exception as error:
            log.unexpected("the consumer hook", error)
            self._requeue_later(delivery)
            return
        self._run(delivery)

    def _problem_with(self, delivery: kombu.Message, fields: Fields) -> Exception | Skipped | None:
        """Why this worker cannot run the task. If it can, a renamed task is given its new name."""
        sent_as = fields["task"]
        newest = self._renamed.get(sent_as, sent_as)
        if newest in self._retired:
            return RETIRED
        name = newest if newest in self._known else sent_as
        if name not in self._known:
            unknown: Exception = NotRegistered(name)
            return unknown
        try:
            if misfit := self._argument_error(delivery, name):
                return misfit
        except DecodeError as error:
            undecoded: Exception = error.with_traceback(None)
            return undecoded
        except Malformed:
            raise
        except Exception as error:  # A known task runs unchecked, as it would without us.
            log.unexpected("the check of a task's arguments", error)
        fields["task"] = name
        return None

    def _track(self, delivery: kombu.Message, fields: Fields, queue_name: str) -> Delivery | None:
        text = delivery.headers.get(HEADER)
        if not isinstance(text, str) or not ('"token"' in text or '"once"' in text):
            return None
        message = self._received(delivery, fields, queue_name)
        if not give_token(message.header):
            return None
        task = self._app.tasks.get(fields["task"])
        tracked = self._tracker.receive(delivery, message, task)
        if self._is_broadcast(self._queue(queue_name)) or (task and compat.has_own_strategy(task)):
            self._tracker.deliveries.end(tracked, UNFOLLOWED)
            return None
        return tracked

    def _may_be_paused(self, name: str) -> bool:
        return name in MAPS or scopes_of(self._app.tasks.get(name)) is not None

    def _received(self, delivery: kombu.Message, fields: Fields, queue_name: str) -> Message:
        _validate(self._app, fields)
        queue = self._queue(queue_name)
        return Message.received(self._app, delivery, queue.name, queue)

    def _far_off(self, fields: Fields) -> FarOff | None:
        """While the database is away, it waits in memory as it would without us."""
        if not fields.get("eta") or self._hold_after is None or not self._parker.can_store():
            return None
        _validate(self._app, fields)
        policy = policy_of(self._app.tasks.get(fields["task"]))
        wait = (epoch_seconds(self._app, fields, "eta") or 0) - time()
        # With room to spare, or one that a relay has just sent would be held again.
        is_far_off = wait > max(self._hold_after, 2 * conf.HOLD_LEAD)
        return FarOff() if is_far_off and policy and policy.durable else None

    def _queue(self, name: str) -> kombu.Queue:
        if name not in self._queues:
            self._queues = {queue.name: queue for queue in self._task_consumer.queues}
        return self._queues[name]

    def _argument_error(self, delivery: kombu.Message, name: str) -> TypeError | None:
        if name not in self._checks:
            self._checks[name] = argument_check(self._app.tasks.get(name))
        if (check := self._checks[name]) is None:
            if not compat.has_own_strategy(self._app.tasks[name]):
                _decode(delivery)  # Celery is about to, and kombu keeps the result.
            return None
        args, kwargs = _arguments_in(_decode(delivery))
        if _error_of(check, args, kwargs) is None:
            return None
        return _error_of(check, args, self._without_added(kwargs, delivery, name))

    def _without_added(self, kwargs: Kwargs, delivery: kombu.Message, name: str) -> Kwargs:
        """Where nothing could remove a keyword, all count, whatever `kwargsrepr` says."""
        task = self._app.tasks.get(name)
        if compat.may_change_keywords() or (task and has_own_hooks(task)):
            return callers_keywords(kwargs, delivery.headers)
        return kwargs

    def _to_keep(
        self, delivery: kombu.Message, fields: Fields, queue_name: str, problem: Problem
    ) -> KeptMessage | None:
        """None for a message that no other worker should or could take."""
        if self._is_broadcast(self._queue(queue_name)):
            return None
        message = self._received(delivery, fields, queue_name)
        if give_token(message.header) and (delivery.delivery_info or {}).get("redelivered"):
            message.header.resent = True
        message.header.call_signature = self._call_signature(delivery, message, problem)
        if compat.is_revoked_by_id(message.task_id):
            problem = REVOKED_BY_ID
        return KeptMessage(delivery, message, problem)

    def _call_signature(
        self, delivery: kombu.Message, message: Message, problem: Problem
    ) -> str | None:
        content_type, former = delivery.content_type, message.header.call_signature
        # It stays so, or a worker that cannot decode it and one that it misfits would trade it.
        was_undecoded = is_undecoded(former) and not isinstance(problem, FarOff)
        if was_undecoded or isinstance(problem, DecodeError) or content_type not in self._accept:
            return self._note_undecoded(message, problem)
        # The arguments of an unknown task may be of types that this release lacks.
        if content_type == PICKLE and not isinstance(problem, TypeError | FarOff):
            return former
        try:
            payload = _decode(delivery, as_plain_json=content_type == JSON)
        except DecodeError:
            return undecoded_call(content_type)
        args, kwargs = _arguments_in(payload)
        return call_signature(args, self._without_added(kwargs, delivery, message.task))

    def _note_undecoded(self, message: Message, problem: Problem) -> str:
        """By its cause, or one bad body would rule this worker out for every call of the task."""
        failures = failures_in(message.header.call_signature)
        if isinstance(problem, TypeError | DecodeError) and message.content_type in self._accept:
            failures.append(digest(message.task, message.content_type, str(problem)))
            self._own.note_undecoded(failures[-1])
        return undecoded_call(message.content_type, failures)

    def _is_broadcast(self, queue: kombu.Queue) -> bool:
        """Whether the queue is this worker's alone."""
        return bool(queue.exclusive) or routing.is_broadcast(queue, self._is_amqp)


def _ended_copy(tracked: Delivery | None) -> Skipped | None:
    """Celery would end it at once, and store REVOKED over the result of another copy."""
    if tracked is None or not tracked.claim.may_be_copy:
        return None
    if tracked.claim.message.has_expired():
        return EXPIRED
    return REVOKED_BY_ID if compat.is_revoked_by_id(tracked.claim.message.task_id) else None


def _error_of(check: Callable[..., object], args: Args, kwargs: Kwargs) -> TypeError | None:
    try:
        check(*args, **kwargs)
    except TypeError as error:
        return error.with_traceback(None)
    return None


def _decode(delivery: kombu.Message, *, as_plain_json: bool = False) -> object:
    """`as_plain_json` leaves the types that were registered with kombu undecoded."""
    try:
        if delivery.errors:
            raise delivery.errors[0][1]
        payload = json.loads(delivery.body) if as_plain_json else delivery.payload
    except ContentDisallowed:
        cause = f"its content type, {delivery.content_type}, is not accepted"
    except Exception as error:  # Each serializer has errors of its own.
        cause = f"its body cannot be decoded ({_without_values(error, delivery.content_type)})"
    else:
        if not isinstance(payload, (str, bytes)):
            return payload
        cause = f"its body cannot be decoded as {delivery.content_type}"
    raise DecodeError(printable(cause))


def _without_values(error: BaseException, content_type: str) -> str:
    """A decoder's error may quote the body. Only those that name a missing type are spelled out."""
    if isinstance(error, DecodeError) and error.args and isinstance(error.args[0], Exception):
        error = error.args[0]
    is_lookup = content_type == PICKLE and isinstance(error, ImportError | AttributeError)
    if is_lookup and (missing := _MISSING_IN_PICKLE.match(str(error))):
        return missing[0]
    match error.args:
        case ("Unsupported type", _, {"__type__": str(name)}):  # From kombu's JSON.
            return f"unsupported type {name!r}"
    return type(error).__name__


# Only these three raise `Malformed`. They do nothing but read the message, so what goes wrong in
# them is the message's fault, and what goes wrong elsewhere is ours.


def _read_fields(delivery: kombu.Message) -> Fields:
    try:
        fields: Fields = delivery.headers if "task" in delivery.headers else delivery.payload
        name = fields["task"]
    except Exception as error:  # Each serializer has errors of its own.
        raise Malformed from error
    if not isinstance(name, str):
        raise Malformed
    return fields


def _arguments_in(payload: Any) -> tuple[Args, Kwargs]:
    try:
        if isinstance(payload, (list, tuple)):
            args, kwargs, _ = payload
        else:
            args, kwargs = payload.get("args", ()), payload.get("kwargs", {})
    except Exception as error:
        raise Malformed from error
    if not isinstance(args, (list, tuple)) or not isinstance(kwargs, (dict, Mapping)):
        raise Malformed
    if kwargs and not all(isinstance(name, str) for name in kwargs):
        raise Malformed
    return args, kwargs


def _validate(app: App, fields: Fields) -> None:
    if not isinstance(fields.get("id"), compat.TASK_ID_TYPES):
        raise Malformed
    try:
        for name in ("eta", "expires"):
            epoch_seconds(app, fields, name)
    except (TypeError, ValueError, OverflowError) as error:
        raise Malformed from error
