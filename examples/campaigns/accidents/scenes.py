"""The accidents. Each forces its bad order, and does the same with or without the safeguards."""

from django.apps import apps
from django.db import transaction

from accidents.witness import LAST_MAIL
from accidents.workers import PATIENCE, Worker
from campaigns import actions
from campaigns.models import Campaign, Recipient
from campaigns.tasks import send_preview

ADDRESSES = [f"reader{number}@example.com" for number in range(20)]


def early_scheduler() -> None:
    with Worker("celery", "fast") as worker:
        _start_slowly(_new_campaign(), worker)
        worker.catch_up()


def late_clean_up() -> None:
    campaign_id = _stop_with_a_backlog()
    actions.start(campaign_id)
    _work_off("celery", "slow", "fast")


def both_races() -> None:
    campaign_id = _stop_with_a_backlog()
    with Worker("celery") as scheduler:
        _start_slowly(campaign_id, scheduler)
    _work_off("celery", "slow", "fast")


def old_workers() -> None:
    campaign_id = _new_campaign()
    with Worker("fast", release="old") as old:
        for address in ADDRESSES:
            send_preview.delay(campaign_id, address)
        old.catch_up()
        old.stop()
    with Worker("fast") as new:
        new.wait_until(_nothing_is_kept)
        new.catch_up()


def killed_worker() -> None:
    actions.start(_new_campaign())
    _work_off("celery")
    LAST_MAIL.write_text(ADDRESSES[7])
    with Worker("fast") as doomed:
        doomed.process.wait(PATIENCE)
    with Worker("fast") as next_one:
        next_one.catch_up()
        next_one.wait_until(lambda: _nothing_is_kept("queued", "running"))


def _new_campaign() -> int:
    campaign = Campaign.objects.create(subject="Spring sale")
    Recipient.objects.bulk_create(Recipient(campaign=campaign, address=a) for a in ADDRESSES)
    return campaign.pk


def _stop_with_a_backlog() -> int:
    campaign_id = _new_campaign()
    actions.start(campaign_id)
    _work_off("celery")
    actions.stop(campaign_id)
    return campaign_id


def _work_off(*queues: str) -> None:
    for queue in queues:
        with Worker(queue) as worker:
            worker.catch_up()


def _start_slowly(campaign_id: int, scheduler: Worker) -> None:
    scheduler.catch_up()
    with transaction.atomic():
        actions.start(campaign_id)
        scheduler.catch_up()  # The rest of the request takes longer than the worker does.


def _nothing_is_kept(*also: str) -> bool:
    if not apps.is_installed("celery_safeguards"):
        return True
    rows = apps.get_model("celery_safeguards", "StoredMessage").objects
    return not rows.filter(state__in=["waiting", "held", "parked", *also]).exists()
