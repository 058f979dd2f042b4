"""The live workers and relays."""

from dataclasses import dataclass

from celery_safeguards.db import heartbeats
from celery_safeguards.operations import reports
from celery_safeguards.operations.places import Places
from celery_safeguards.utils.timestamps import span
from celery_safeguards.worker.capabilities import Capabilities


@dataclass(frozen=True)
class Member:
    """A worker, or with no queues a dedicated relay. Either sends the rows that are due."""

    namespace: str
    hostname: str
    seen_at: int
    capabilities: Capabilities


def alive(places: Places, namespace: str | None) -> list[Member]:
    beats = places.main.run(reports.beats, places.now() - span(heartbeats.ALIVE_FOR))
    return [
        Member(beat.namespace, beat.hostname, beat.seen_at, Capabilities.load(beat.capabilities))
        for beat in beats
        if namespace in (None, beat.namespace)
    ]
