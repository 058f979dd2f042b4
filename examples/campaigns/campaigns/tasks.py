from django.core.mail import send_mail
from django.db import InterfaceError, OperationalError, transaction
from django.db.models import QuerySet
from django.utils import timezone

from campaigns.models import Campaign, Recipient, State
from celery_safeguards import safe_task

RETRY = {
    "autoretry_for": (InterfaceError, OperationalError, OSError),
    "retry_backoff": True,
    "max_retries": 10,
}


@safe_task(scope="campaign:{campaign_id}", acks_late=True, **RETRY)
def schedule_sends(campaign_id: int) -> None:
    if recipient_ids := list(_due(campaign_id).values_list("pk", flat=True)):
        with transaction.atomic():  # All or none, and in one write.
            for recipient_id in recipient_ids:
                send_message.delay(campaign_id, recipient_id)


# With `acks_late`, it starts again if its worker dies.
@safe_task(scope="campaign:{campaign_id}", acks_late=True, **RETRY)
def send_message(campaign_id: int, recipient_id: int) -> None:
    # A cutoff does not stop a task that has started, and this one may start twice.
    due = _due(campaign_id).select_related("campaign").select_for_update(of=["self"])
    with transaction.atomic():
        if recipient := due.filter(pk=recipient_id).first():
            _mail(recipient.campaign, recipient.address)
            recipient.sent_at = timezone.now()
            recipient.save(update_fields=["sent_at"])


@safe_task(**RETRY)
def send_preview(campaign_id: int, address: str) -> None:
    """It has no scope, so a pause leaves it alone."""
    _mail(Campaign.objects.get(pk=campaign_id), address)


def _due(campaign_id: int) -> QuerySet[Recipient]:
    return Recipient.objects.filter(
        campaign_id=campaign_id, campaign__state=State.RUNNING, sent_at=None
    )


def _mail(campaign: Campaign, address: str) -> None:
    send_mail(campaign.subject, campaign.body, "news@example.com", [address])
