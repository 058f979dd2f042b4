"""The same app code, run with fewer safeguards or as an older release."""

import os
import sys
from types import ModuleType

from celery import shared_task
from celery.signals import worker_init
from django.utils import timezone

import celery_safeguards
from mysite import app

#: The safeguards that stay on: any of "commit", "cutoff" and "deploy". None is stock Celery.
KEPT = set(os.environ["CAMPAIGNS_SAFEGUARDS"].split())
#: It gives up after this many of other campaigns, or a long queue would hold it for minutes.
MAX_PASSED_OVER = 20


def apply(installed_apps: list[str], **task_options) -> None:
    """Call from the settings, before the app's tasks are imported."""
    safe_task = celery_safeguards.safe_task

    def decorator(scope=None, **options):
        if not KEPT:
            return shared_task(scope_for=staticmethod(_scope_for), **options)
        return safe_task(scope=scope, on_commit="commit" in KEPT, **options, **task_options)

    celery_safeguards.safe_task = decorator
    if "deploy" not in KEPT:
        app.steps["consumer"].discard(celery_safeguards.SafeguardsStep)
    if "cutoff" not in KEPT:
        _clean_up_by_purging()
    if not KEPT:
        installed_apps.remove("celery_safeguards")
    if os.environ.get("CAMPAIGNS_RELEASE") == "old":
        worker_init.connect(_forget_previews)


def _forget_previews(**_) -> None:
    app.tasks.unregister("campaigns.tasks.send_preview")


def _clean_up_by_purging() -> None:
    """The usual clean-up where there is no cutoff: drop the campaign's queued sends."""

    @shared_task(name="celery_safeguards.tasks.revoke_scope")
    def purge(scope, *, created_before):
        with app.connection_for_read() as connection:
            queue = app.amqp.queues["fast"].bind(connection.default_channel)
            queue.declare()
            others = []
            while len(others) < MAX_PASSED_OVER and (message := queue.get(accept=["json"])):
                is_send = message.headers["task"] == "campaigns.tasks.send_message"
                if is_send and scope == _scope_for(message.payload[0][0]):
                    message.ack()
                else:
                    others.append(message)
            for message in others:
                message.requeue()

    stand_in = sys.modules["celery_safeguards.tasks"] = ModuleType("celery_safeguards.tasks")
    stand_in.revoke_scope = purge
    celery_safeguards.now = timezone.now
    celery_safeguards.revoke = celery_safeguards.pause = celery_safeguards.resume = _do_nothing


def _do_nothing(*_, **__) -> None:
    pass


def _scope_for(campaign_id: int) -> str:
    return f"campaign:{campaign_id}"
