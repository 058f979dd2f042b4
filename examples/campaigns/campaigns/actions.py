"""Pause, resume and cancel. Each changes the row first: its lock puts rival actions in order."""

from django.db import transaction

from campaigns.models import Campaign, State
from campaigns.tasks import schedule_sends, send_message
from celery_safeguards import now
from celery_safeguards.tasks import revoke_scope


@transaction.atomic
def resume(campaign_id: int) -> None:
    """Also starts a new campaign."""
    if _move(campaign_id, [State.PAUSED], to=State.RUNNING):
        schedule_sends.delay(campaign_id)


@transaction.atomic
def pause(campaign_id: int) -> None:
    if _move(campaign_id, [State.RUNNING], to=State.PAUSED):
        # The cutoff holds from this commit. However late the clean-up runs, it spares later tasks.
        revoke_scope.delay(send_message.scope_for(campaign_id=campaign_id), created_before=now())


@transaction.atomic
def cancel(campaign_id: int) -> None:
    if _move(campaign_id, [State.PAUSED, State.RUNNING], to=State.CANCELLED):
        revoke_scope.delay(send_message.scope_for(campaign_id=campaign_id), created_before=None)


def _move(campaign_id: int, sources: list[State], to: State) -> bool:
    return bool(Campaign.objects.filter(pk=campaign_id, state__in=sources).update(state=to))
