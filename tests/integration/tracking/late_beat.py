"""Imported by a worker, this has it write its record once more after its pool has stopped."""

from celery.signals import worker_init

from tests.project.probes import record


@worker_init.connect
def add_beat(**_):
    from celery_safeguards.worker.tracking import Tracker

    stop = Tracker.stop

    def beat_and_stop(tracker, settle):
        tracker.presence.write()
        record("beat")
        return stop(tracker, settle)

    Tracker.stop = beat_and_stop
