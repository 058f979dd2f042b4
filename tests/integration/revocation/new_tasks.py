from celery_safeguards import safe_task
from tests.project.probes import record


@safe_task(scope="campaign:{campaign_id}")
def novelty(campaign_id, name):
    record("sent", name)
