from django.core.mail import send_mail
from django.db import InterfaceError, OperationalError, transaction
from django.utils import timezone

from campaigns.models import Campaign, Recipient, State
from celery_safeguards import Skip, safe_task

RETRY = {
    "autoretry_for": (InterfaceError, OperationalError, OSError),
    "retry_backoff": True,
    "max_retries": 10,
}


@safe_task(scope="campaign:{campaign_id}", acks_late=True, **RETRY)
def schedule_sends(campaign_id: int) -> None:
    unsent = _under_way(campaign_id).recipients.filter(sent_at=None)
    with transaction.atomic():  # All or none, and in one write.
        for recipient_id in unsent.values_list("pk", flat=True):
            send_message.delay(campaign_id, recipient_id)


# With `acks_late`, it starts again if its worker dies.
@safe_task(scope="campaign:{campaign_id}", acks_late=True, **RETRY)
def send_message(campaign_id: int, recipient_id: int) -> None:
    campaign = _under_way(campaign_id)
    with transaction.atomic():  # With a lock, since it may start twice.
        unsent = Recipient.objects.select_for_update().filter(pk=recipient_id, sent_at=None)
        if (recipient := unsent.first()) is None:
            raise Skip("the recipient has had it, or was removed")
        _mail(campaign, recipient.address)
        recipient.sent_at = timezone.now()
        recipient.save(update_fields=["sent_at"])


@safe_task(**RETRY)
def send_preview(campaign_id: int, address: str) -> None:
    """It has no scope, so a pause leaves it alone."""
    _mail(Campaign.objects.get(pk=campaign_id), address)


def _under_way(campaign_id: int) -> Campaign:
    """A cutoff does not stop a task that has started. One that a pause has missed must go on."""
    campaign = Campaign.objects.filter(pk=campaign_id).first()
    if campaign is None or campaign.state not in (State.RUNNING, State.PAUSED):
        raise Skip(f"the campaign is {campaign.state if campaign else 'deleted'}")
    return campaign


def _mail(campaign: Campaign, address: str) -> None:
    send_mail(campaign.subject, campaign.body, "news@example.com", [address])
