"""A message that this worker cannot run, and has not yet acked."""

from dataclasses import dataclass, field
from random import uniform
from time import monotonic
from typing import NamedTuple

import kombu

from celery_safeguards.message import Message

# Redis serves the worker that has waited longest, and each asks anew every second. After a rest of
# fixed length, that would be the same worker every time.
REST_BETWEEN = (1, 2)


class Skip(NamedTuple):
    """It is not to run on any worker."""

    cause: str
    reason: str


@dataclass(slots=True)
class Arrival:
    delivery: kombu.Message
    message: Message
    #: `NotRegistered`, or the `TypeError` that its arguments would raise.
    problem: Exception | Skip
    #: If it cannot be stored, when it goes back on its queue.
    rests_until: float = field(default_factory=lambda: monotonic() + uniform(*REST_BETWEEN))
    #: Whether the prefetch window was widened to make up for it.
    has_credit: bool = False
    #: Set once a write with it has failed, in case it was the cause.
    is_suspect: bool = False
    #: Why no database would take it, if so.
    flaw: Exception | None = None

    def may_hold_claim(self) -> bool:
        """Whether a `once` task may have started as this copy, which then shuts out a new one."""
        if self.message.header.once is None:
            return False
        info = self.delivery.delivery_info or {}
        return bool(info.get("redelivered")) or "sqs_message" in info  # SQS does not say.
