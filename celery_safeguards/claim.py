"""One delivery of a tracked message: its claim on the row, and how it ends."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, fields
from functools import cache
from math import inf
from operator import attrgetter
from time import monotonic
from typing import Any, NamedTuple

from celery.exceptions import Ignore, TaskRevokedError

from celery_safeguards import conf
from celery_safeguards.db.connections import CALL_TIMEOUT
from celery_safeguards.db.rows import Holder, IfLost, Row, State, random_id
from celery_safeguards.message import Header, Message
from celery_safeguards.utils.protocols import App, Request, Task

MAX_COUNTDOWN = 5
MAX_TIMEOUT = 5
#: Seconds for which the cutoffs that were read with a claim need no second reading.
CUTOFFS_FRESH_FOR = 0.02


@dataclass(slots=True)
class Claim:
    #: As it was received. Its header has a token.
    message: Message
    id: int = field(default_factory=random_id)
    worker: int = Holder.NOBODY
    hostname: str = ""
    if_lost: str = IfLost.FAIL
    #: Whether the broker, or a relay, may have delivered this message before.
    may_be_copy: bool = False
    #: Whether it may have been rejected, and brought back on purpose, as by a dead-letter loop.
    was_rejected: bool = False
    #: Whether it is to wait, since another copy may have run that is not on record yet.
    is_too_early: bool = False
    #: Whether Celery found it expired or revoked, and so left its chain and its lock to us.
    was_skipped_by_celery: bool = False
    #: Set once it is won: the row, and whether its id was revoked through Celery.
    row_id: int | None = None
    is_revoked: bool = False
    #: Rows that the pool could not write, and could take to its death. Each has when it was sent.
    next_tries: Sequence[tuple[Row, float]] = ()
    #: When its scopes were seen to have no cutoff and no pause, if they were.
    unrevoked_at: float = -inf

    def __reduce__(self) -> tuple[object, ...]:
        """For the pool. Plain tuples take a third of the time of three objects with slots."""
        message = self.message
        return _unpickle, (_OF_CLAIM(self), _OF_MESSAGE(message), _OF_HEADER(message.header))

    @property
    def needs_database(self) -> bool:
        """Whether not even a first copy runs without it."""
        return bool(self.message.header.scopes) or self.message.header.once is not None

    @property
    def is_unrevoked(self) -> bool:
        return monotonic() - self.unrevoked_at < CUTOFFS_FRESH_FOR

    @property
    def alias(self) -> str:
        return conf.known_alias(self.message.header.database)

    @property
    def is_hidden(self) -> bool:
        return bool(self.message.header.hidden)


_OF_HEADER = attrgetter(*(each.name for each in fields(Header)))
_OF_MESSAGE = attrgetter(*(each.name for each in fields(Message) if each.name != "header"))
_OF_CLAIM = attrgetter(*(each.name for each in fields(Claim) if each.name != "message"))


def _unpickle(claim: Sequence[Any], message: Sequence[Any], header: Sequence[Any]) -> Claim:
    whole: list[Any] = [*message, Header(*header)]
    return Claim(Message(*whole), *claim)


class Ending(NamedTuple):
    """What a delivery leaves its row as.

    `queued` gives the claim back, and `running` says that its process has gone.
    """

    state: str
    reason: str = ""
    #: For those two: whether it counts towards MAX_RESTARTS, and what is to become of the task.
    is_restart: bool = False
    if_lost: str | None = None
    #: For `errored`: the error's text, which may quote arguments.
    error: str = ""


RELEASED = Ending(State.QUEUED)


def give_token(header: Header) -> bool:
    """Whether a message is to be claimed. With `once=True` it is, though it was sent untracked."""
    if header.token is None and header.once is not None:
        header.token, header.hidden = header.once, True  # Its arguments were not to be kept.
    return header.token is not None


def timeout(task: Task, own_limits: Sequence[float | None] | None, connect_time: float) -> float:
    """A query before the body runs inside the task's time limits, so it gets a little of them."""
    limits = (*(own_limits or ()), task.time_limit, task.soft_time_limit)
    from_settings = _limits_in_settings(task.app)
    limit = min((float(each) for each in (*limits, *from_settings) if each), default=inf)
    for_login = min(2 * connect_time, MAX_TIMEOUT, limit / 2)
    return max(min(limit / 10, CALL_TIMEOUT), for_login)


@cache
def _limits_in_settings(app: App) -> tuple[float | None, float | None]:
    return app.conf.task_time_limit, app.conf.task_soft_time_limit


def countdown() -> float:
    """For a task that is sent back to wait for the database."""
    return min(max(conf.settings().requeue_delay, 1), MAX_COUNTDOWN)


class SentBack(Ignore):  # type: ignore[misc]
    """The task has not begun, and is on its queue again."""


class Paused(Ignore):  # type: ignore[misc]
    """The task has not begun, and waits in the table for a `resume`."""

    #: In eager mode, its caller's way to apply it again, and so to learn its result.
    on_resume: Callable[[Callable[[], Any]], object] = staticmethod(lambda apply: apply())


def cause_of_skip(raised: object) -> TaskRevokedError | None:
    """A task that is skipped raises `Ignore`, with the cause inside."""
    cause = next(iter(raised.args), None) if isinstance(raised, Ignore) else None
    return cause if isinstance(cause, TaskRevokedError) else None


#: In a pool process, while it runs a tracked task.
current: ContextVar[Claim | None] = ContextVar("claim", default=None)
#: And while it runs any other that a pause could stop.
untracked: ContextVar[Message | None] = ContextVar("untracked", default=None)


def queue_of(request: Request) -> str:
    """Celery's request has only the routing key, which may be another for each message."""
    info, asked = request.delivery_info or {}, current.get()
    if (message := asked.message if asked else untracked.get()) and message.task_id == request.id:
        return message.queue
    return str(info.get("queue") or info.get("routing_key") or "")
