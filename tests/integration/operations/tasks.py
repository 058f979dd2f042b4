from celery import shared_task

from celery_safeguards import Skip, safe_task
from tests.project.probes import RELEASE, pause_at, record


@safe_task(scope="campaign:{campaign_id}")
def send(campaign_id, name):
    record("sent", name)


@shared_task
def step(*_):
    pause_at("step")
    record("step")


@safe_task
def guarded():
    raise Skip("not today")


if RELEASE == "older signature":

    @shared_task
    def novelty():
        record("novelty")

elif RELEASE == "new":

    @shared_task
    def novelty(*_):
        record("novelty")
