import json

from celery_safeguards import now
from celery_safeguards.tasks import revoke_scope
from tests.support.databases import STORED

#: Makes a sweep know the queue "side", which no worker reads unless a test says so.
SIDE_QUEUE = {"task_routes": {"*.routed": {"queue": "side"}}}


def pause(campaign):
    """For a producer: run the revocation task there, and return its count."""
    return revoke_scope(f"campaign:{campaign}", created_before=now())


def cancel(campaign):
    return revoke_scope(f"campaign:{campaign}", created_before=None)


def entries(site, key="celery"):
    """A Redis queue's entries, oldest first."""
    return site.broker.redis.client().lrange(key, 0, -1)[::-1]


def queued_ids(site, key="celery"):
    return [json.loads(entry)["properties"]["correlation_id"] for entry in entries(site, key)]


def leftovers(site):
    return site.broker.redis.client().keys("*_safeguards.sweep[^-]*")  # Not the throttle.


def stored_ids(site):
    rows = site.database.execute(f"SELECT task_id FROM {STORED}")
    return {row[0] for row in rows}
