"""HOLD_AFTER: whether a far-off task waits in the table, and not in a worker's memory."""

from time import monotonic, time

from celery_safeguards import conf
from celery_safeguards.db import schema
from celery_safeguards.db.connections import CALL_TIMEOUT, Database
from celery_safeguards.message import Message
from celery_safeguards.relay.ownership import Environment
from celery_safeguards.utils.protocols import App

ASK_AGAIN_AFTER = 1

_relay_seen_at: dict[str, float] = {}


def delay_for(app: App, message: Message) -> float | None:
    """For how many seconds to hold the message, if at all."""
    hold_after = conf.hold_after(app)
    if hold_after is None or message.eta is None or (wait := message.eta - time()) <= hold_after:
        return None
    if message.is_delayed_by_broker():
        return None  # The broker would delay it all over again.
    namespace = conf.namespace(app)
    if monotonic() - _relay_seen_at.get(namespace, -ASK_AGAIN_AFTER) >= ASK_AGAIN_AFTER:
        if not _has_live_relay(app):
            return None
        _relay_seen_at[namespace] = monotonic()
    return max(wait - conf.HOLD_LEAD, 0)


def _has_live_relay(app: App) -> bool:
    database = Database(timeout=CALL_TIMEOUT, apart=True)
    # One of release 0.1 has no origin, and would not send a tracked row.
    return database.run(schema.is_ready) and any(Environment(app).live_workers(database).values())
