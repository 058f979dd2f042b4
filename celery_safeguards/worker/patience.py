"""How long a message that could not run waits this time, and when its patience is spent."""

from dataclasses import replace
from hashlib import blake2b
from math import inf
from time import time

from celery_safeguards import conf, lifecycle
from celery_safeguards.db.rows import Row, State
from celery_safeguards.message import Header, Message
from celery_safeguards.utils.timestamps import span

#: With a capable worker alive, the wait is short, and grows with each time that it is missed.
FIRST_MISS_DELAY = 0.5
MISS_DELAY_STEP = 0.05
MIN_DELAY = 0.05


def next_row(received: Message, reason: str, now: int, is_runnable_elsewhere: bool) -> Row:
    """The row for a message: parked for a while, or failed.

    The row's header is the one that the message will carry when it is next sent.
    """
    envelope, header, digest = received.envelope(), replace(received.header), _digest(received)
    # Anyone can write a header, so a time in the future is not believed.
    header.kept_at = min(header.kept_at or now, now)
    delay: float | None
    if is_runnable_elsewhere:
        # Spread out. In one burst, the idle old workers would take nearly all of them again.
        delay = _count_miss(header) * (0.5 + digest / 2**63)
        header.renew_patience()
    elif received.eta is not None and received.eta > time():
        delay = received.eta - time()
        header.renew_patience()
    else:
        delay = _spend_patience(header, now)
    if delay is not None:
        if received.expires is not None:
            delay = min(delay, received.expires - time())
        delay = max(delay, MIN_DELAY)
    # The last bit tells failed from parked: a redelivery may be classified otherwise, and must not
    # then be taken for stored already.
    header.row = digest & ~1 | (delay is None)
    return Row(
        id=header.row,
        state=State.FAILED if delay is None else State.PARKED,
        message=replace(received, header=header),
        envelope=envelope,
        delay=delay,
        reason=reason,
        created_at=header.kept_at,
    )


def held_row(received: Message, now: int) -> Row:
    header = replace(received.header, row=_digest(received))
    header.kept_at = min(header.kept_at or now, now)
    due = min((received.eta or 0) - conf.HOLD_LEAD, received.expires or inf)
    message, delay = replace(received, header=header), max(due - time(), MIN_DELAY)
    return Row(header.row or 0, State.HELD, message, received.envelope(), delay)


def paused_row(received: Message, scope: str) -> Row:
    header = replace(received.header, row=_digest(received))
    return lifecycle.paused_row(header.row or 0, replace(received, header=header), scope)


def _count_miss(header: Header) -> float:
    """Note that the message missed a worker that could run it. Returns the seconds to wait."""
    misses = header.misses or 0
    header.misses = misses + 1
    return FIRST_MISS_DELAY + min(MISS_DELAY_STEP * misses, conf.settings().requeue_delay)


def _spend_patience(header: Header, now: int) -> float | None:
    """Count a requeue, and return the seconds to wait. None once requeues and time are spent."""
    settings, requeues = conf.settings(), header.requeues or 0
    header.patient_since = min(header.patient_since or now, now)
    has_waited = now - header.patient_since >= span(settings.requeue_delay) * settings.max_requeues
    if requeues >= settings.max_requeues and has_waited:
        return None
    header.requeues = requeues + 1
    return settings.requeue_delay


def _digest(message: Message) -> int:
    """63 bits that are the same for a redelivery, which is then stored once.

    They differ for a requeue, whose header names the row that it came from. Otherwise a message
    could be parked into the very row that its relay is about to delete.
    """
    # At a redelivery, RabbitMQ reorders the headers, and adds counters of its own.
    headers = sorted(item for item in message.headers.items() if not item[0].startswith("x-"))
    digest = blake2b(message.body_bytes(), digest_size=8)
    digest.update(ascii((message.queue, headers, message.header.dump())).encode())
    return int.from_bytes(digest.digest(), "big") >> 1
