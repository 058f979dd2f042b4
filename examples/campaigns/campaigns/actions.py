"""What an editor can do. Each changes the row first: its lock puts rival actions in order.

Each returns whether the campaign was in a state to which it applies.
"""

from django.db import transaction

import celery_safeguards as safeguards
from campaigns.models import Campaign, State
from campaigns.tasks import schedule_sends, send_message
from celery_safeguards.tasks import revoke_scope


@transaction.atomic
def start(campaign_id: int) -> bool:
    if has_moved := _move(campaign_id, [State.STOPPED], to=State.RUNNING):
        schedule_sends.delay(campaign_id)
    return has_moved


@transaction.atomic
def pause(campaign_id: int) -> bool:
    """The queued sends wait, and `resume` goes on with them."""
    if has_moved := _move(campaign_id, [State.RUNNING], to=State.PAUSED):
        safeguards.pause(_scope(campaign_id))
    return has_moved


@transaction.atomic
def resume(campaign_id: int) -> bool:
    if has_moved := _move(campaign_id, [State.PAUSED], to=State.RUNNING):
        safeguards.resume(_scope(campaign_id))
    return has_moved


@transaction.atomic
def stop(campaign_id: int) -> bool:
    """For a change of recipients: the queued sends go, and `start` makes new ones."""
    if has_moved := _move(campaign_id, [State.RUNNING], to=State.STOPPED):
        # The cutoff holds from this commit. However late the clean-up runs, it spares later tasks.
        revoke_scope.delay(_scope(campaign_id), created_before=safeguards.now())
    return has_moved


@transaction.atomic
def cancel(campaign_id: int) -> bool:
    sources = [State.STOPPED, State.RUNNING, State.PAUSED]
    if has_moved := _move(campaign_id, sources, to=State.CANCELLED):
        safeguards.revoke(_scope(campaign_id), forever=True)
        safeguards.resume(_scope(campaign_id))  # Or it would be listed as paused for ever.
        revoke_scope.delay(_scope(campaign_id), created_before=None)
    return has_moved


def stalled() -> list[Campaign]:
    """Those that are running with nothing queued: they have recipients left, and no task."""
    unfinished = Campaign.objects.filter(
        state=State.RUNNING, recipients__isnull=False, recipients__sent_at=None
    )
    idle = [each.pk for each in unfinished.distinct() if not safeguards.pending(_scope(each.pk))]
    # Read again: its last send may have ended since the first query.
    return list(unfinished.filter(pk__in=idle).distinct())


def _scope(campaign_id: int) -> str:
    return send_message.scope_for(campaign_id=campaign_id)


def _move(campaign_id: int, sources: list[State], to: State) -> bool:
    return bool(Campaign.objects.filter(pk=campaign_id, state__in=sources).update(state=to))
