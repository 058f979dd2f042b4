from celery_once import QueueOnce
from celery_singleton import Singleton

from celery_safeguards import Skip, is_revoked, safe_task
from tests.project.probes import pause_at, record


def deliver(campaign_id):
    pause_at("midway")
    if not is_revoked():
        record("sent", campaign_id)


options = {"scope": "campaign:{campaign_id}"}
BY_LIBRARY = {
    "singleton": safe_task(name="singleton", base=Singleton, **options)(deliver),
    "once": safe_task(name="once", base=QueueOnce, once={"graceful": True}, **options)(deliver),
}


@safe_task(**options)
def schedule(campaign_id, library):
    pause_at("schedule")
    BY_LIBRARY[library].delay(campaign_id)
    pause_at("scheduled")


@safe_task(base=Singleton, bind=True)
def retried(self):
    if not self.request.retries:
        raise self.retry(countdown=0)
    record("sent", "retry")


@safe_task(base=QueueOnce, once={"graceful": True, "unlock_before_run": True})
def unlocks_and_skips():
    pause_at("unlocked")
    raise Skip("it is not needed")
