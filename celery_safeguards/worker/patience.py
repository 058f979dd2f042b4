"""How long a message that could not run waits this time, and when its patience is spent."""

from dataclasses import replace
from hashlib import blake2b
from time import time

from celery_safeguards import conf
from celery_safeguards.db.rows import Row, State
from celery_safeguards.message import Message
from celery_safeguards.utils.timestamps import span

#: With a capable worker alive, the wait is short, and grows with each time that it is missed.
FIRST_MISS_DELAY = 0.5
MISS_DELAY_STEP = 0.05
SHORTEST_DELAY = 0.05


def next_row(received: Message, reason: str, now: int, is_runnable_elsewhere: bool) -> Row:
    """The row for a message. Its marks are those that it will carry when it is next sent."""
    settings, envelope = conf.settings(), received.envelope()
    header, identity = replace(received.header), _identity(received)
    # Anyone can write these marks, so a time in the future is not believed.
    header.kept_at = min(header.kept_at or now, now)
    delay: float | None
    if is_runnable_elsewhere:
        misses = header.misses or 0
        delay = FIRST_MISS_DELAY + min(MISS_DELAY_STEP * misses, settings.requeue_delay)
        # Spread out. In one burst, the idle old workers would take nearly all of them again.
        delay *= 0.5 + identity / 2**63
        header.misses = misses + 1
        header.renew_patience()
    elif received.eta is not None and received.eta > time():
        delay = received.eta - time()
        header.renew_patience()
    else:
        header.patient_since = min(header.patient_since or now, now)
        requeues = header.requeues or 0
        has_waited = (
            now - header.patient_since >= span(settings.requeue_delay) * settings.max_requeues
        )
        if requeues >= settings.max_requeues and has_waited:
            delay = None
        else:
            delay, header.requeues = settings.requeue_delay, requeues + 1
    if delay is not None:
        if received.expires is not None:
            delay = min(delay, received.expires - time())
        delay = max(delay, SHORTEST_DELAY)
    # A redelivery may be judged otherwise, and must not then be taken for stored already.
    header.row = identity & ~1 | (delay is None)
    return Row(
        id=header.row,
        state=State.FAILED if delay is None else State.PARKED,
        message=replace(received, header=header),
        envelope=envelope,
        delay=delay,
        reason=reason,
        created_at=header.kept_at,
    )


def _identity(message: Message) -> int:
    """The same for a redelivery, which is then stored once.

    It differs for a requeue, whose marks name the row that it came from. Otherwise a message could
    be parked into the very row that its relay is about to delete.
    """
    # At a redelivery, RabbitMQ reorders the headers, and adds counters of its own.
    headers = sorted(item for item in message.headers.items() if not item[0].startswith("x-"))
    digest = blake2b(message.body_bytes(), digest_size=8)
    digest.update(ascii((message.queue, headers, message.header.dump())).encode())
    return int.from_bytes(digest.digest(), "big") >> 1
