from celery import shared_task

from celery_safeguards import safe_task
from tests.project.probes import RELEASE, record


@safe_task(scope="campaign:{campaign_id}")
def send(campaign_id, name):
    record("sent", name)


if RELEASE == "new":

    @shared_task
    def novelty(number):
        record("novelty", number)
