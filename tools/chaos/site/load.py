"""What a producer does: the example's own actions, chosen at random."""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from campaigns import actions
from campaigns.models import Campaign, Recipient
from campaigns.tasks import send_preview
from django.db import Error, connection, transaction
from kombu.exceptions import OperationalError

#: All producers act on the newest campaigns. The older ones are left to finish.
CONTESTED = 6
#: Seconds of load that a producer makes up for after an outage.
MAX_CATCH_UP_SECONDS = 5


def steady(rate: float) -> None:
    steps = {_launch: 5, _stop: 2, _start: 4, _stop_and_start: 1, _previews: 8, _cancel: 0.2}
    steps |= {_pause: 2, _resume: 1.5}
    due = time.monotonic()
    while True:
        try:
            if random.random() < 0.1:
                send_preview.delay(_contested(), "outside@example.com")
            with _request(rolls_back=random.random() < 0.1):
                tasks = random.choices([*steps], [*steps.values()])[0]()
        except (Error, OperationalError) as error:
            print(f"A request failed: {error!r}")
            connection.close()
            time.sleep(0.1)
            continue
        due = max(due, time.monotonic() - MAX_CATCH_UP_SECONDS) + tasks / rate
        time.sleep(max(due - time.monotonic(), 0))


def rounds(count: int) -> None:
    """Each round has a campaign of its own, so that no later start can hide a stranding."""
    for _ in range(count):
        size = random.randint(3, 12)
        with _request():
            campaign_id = new_campaign(size)
            actions.start(campaign_id)
        _wait_for_sends(campaign_id, random.choice([0, 1, 1, size // 2]))
        time.sleep(random.uniform(0, 0.01))
        if random.random() < 0.2:
            with _request():
                actions.stop(campaign_id)
                actions.start(campaign_id)
            continue
        with _request():
            actions.stop(campaign_id)
        time.sleep(random.choice([0, 0, 0.03]))
        with _request():
            actions.start(campaign_id)


def resume_all() -> None:
    for campaign_id in _paused():
        actions.resume(campaign_id)


def new_campaign(size: int) -> int:
    campaign = Campaign.objects.create(subject="Chaos")
    Recipient.objects.bulk_create(
        Recipient(campaign=campaign, address=f"reader{n}@example.com") for n in range(size)
    )
    return campaign.pk


@contextmanager
def _request(rolls_back: bool = False) -> Iterator[None]:
    with transaction.atomic():
        # The waits widen the gaps that a fault has to hit: after the commit, and before it.
        transaction.on_commit(_linger)
        yield
        _linger()
        transaction.set_rollback(rolls_back)


def _linger() -> None:
    time.sleep(random.choice([0, 0, 0.005, 0.04]))


def _wait_for_sends(campaign_id: int, count: int) -> None:
    sent = Recipient.objects.filter(campaign_id=campaign_id, sent_at__isnull=False)
    deadline = time.monotonic() + 1
    while count and sent.count() < count and time.monotonic() < deadline:
        time.sleep(0.01)


def _paused():
    return Campaign.objects.filter(state="paused").values_list("pk", flat=True)


def _contested() -> int:
    return random.choice(Campaign.objects.order_by("-pk").values_list("pk", flat=True)[:CONTESTED])


# Each step returns about how many tasks it sets off.


def _launch() -> int:
    size = random.randint(5, 50)
    actions.start(new_campaign(size))
    return size + 1


def _stop() -> int:
    actions.stop(_contested())
    return 1


def _start() -> int:
    actions.start(_contested())
    return 1


def _stop_and_start() -> int:
    campaign_id = _contested()
    actions.stop(campaign_id)
    actions.start(campaign_id)
    return 2


def _pause() -> int:
    actions.pause(_contested())
    return 0


def _resume() -> int:
    for campaign_id in _paused().order_by("?")[:1]:
        actions.resume(campaign_id)
    return 0


def _cancel() -> int:
    actions.cancel(_contested())
    return 1


def _previews() -> int:
    campaign_id, kept = _contested(), 0
    for _ in range(random.randint(1, 4)):
        count, is_undone = random.randint(1, 15), random.random() < 0.2
        with transaction.atomic():
            for _ in range(count):
                send_preview.delay(campaign_id, "editor@example.com")
            transaction.set_rollback(is_undone)
        kept += 0 if is_undone else count
    return kept
