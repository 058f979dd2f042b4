"""The admin pages. Only `django.contrib.admin` imports this."""

from django.contrib import admin

from celery_safeguards.admin.messages import MessageAdmin
from celery_safeguards.admin.overview import OverviewAdmin
from celery_safeguards.admin.pauses import PauseAdmin
from celery_safeguards.admin.revocations import RevocationAdmin
from celery_safeguards.models import Overview, Pause, Revocation, StoredMessage

__all__ = ["register"]


def register(site: admin.AdminSite) -> None:
    """Add the pages to an admin site of your own. The default site has them already."""
    site.register(Overview, OverviewAdmin)
    site.register(StoredMessage, MessageAdmin)
    site.register(Pause, PauseAdmin)
    site.register(Revocation, RevocationAdmin)


register(admin.site)
