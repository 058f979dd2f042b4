from celery import shared_task

from celery_safeguards import Skip, safe_task
from tests.project.probes import RELEASE, pause_at, record

CAMPAIGN = "campaign:{campaign}"


@safe_task(name="pausing.send", scope=CAMPAIGN, track_started=True)
def send(campaign, name):
    record("sent", name)
    pause_at("send")
    return name


@safe_task(name="pausing.untracked", scope=CAMPAIGN, durable=False)
def untracked(campaign, name):
    record("sent", name if isinstance(name, str) else type(name).__name__)


@safe_task(name="pausing.send_for", scope=[CAMPAIGN, "tenant:{tenant}"])
def send_for(tenant, campaign, name):
    record("sent", name)


@safe_task(
    name="pausing.rescoped", scope=[CAMPAIGN, "customer:{customer}"][: 2 if RELEASE == "new" else 1]
)
def rescoped(campaign, customer):
    record("sent", customer)


@safe_task(name="pausing.newly_scoped", scope="customer:{customer}" if RELEASE == "new" else None)
def newly_scoped(customer):
    record("sent", customer)


@safe_task(name="pausing.retries", bind=True, scope=CAMPAIGN, max_retries=1)
def retries(self, campaign):
    record("tried", self.request.retries)
    if not self.request.retries:
        pause_at("retry")
        raise self.retry(countdown=1)


@safe_task(name="pausing.guarded", scope=CAMPAIGN, autoretry_for=(Exception,), retry_backoff=False)
def guarded(campaign):
    record("guarded", campaign)
    if campaign < 0:
        raise Skip("the campaign is gone")
    return campaign


@shared_task(name="pausing.undecorated_guard")
def undecorated_guard(number=-1):
    if number < 0:
        raise Skip("not today")
    return number


@safe_task(name="pausing.other")
def other(name):
    record("sent", name)


if RELEASE == "new":

    @safe_task(name="pausing.novel", scope=CAMPAIGN)
    def novel(campaign):
        record("sent", "novel")
