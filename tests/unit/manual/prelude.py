"""What the manual's samples take for granted: settings, a Celery app and a campaign."""

import sys
from pathlib import Path

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connection, models
from django.test import override_settings

from tests.project import app
from tests.unit.manual.pages import samples


def given_names():
    class Campaign(models.Model):
        state = models.CharField(max_length=20, default="running")
        sent = []

        class Meta:
            app_label = "project"

        def unsent_recipient_ids(self):
            return [1, 2]

        def send_to(self, recipient_id):
            self.sent.append(recipient_id)

        def pause(self):
            self.state = "paused"

        def resume(self):
            self.state = "running"

    with connection.schema_editor() as editor:
        editor.create_model(Campaign)
    campaign = Campaign.objects.create()
    return {"INSTALLED_APPS": [], "app": app, "Campaign": Campaign, "campaign": campaign}


def run_page(page, afterwards):
    """Run a page's samples in one namespace, and then some further code."""
    settings.DATABASES["default"]["NAME"] = "db.sqlite3"  # Other connections must see it too.
    django.setup()
    call_command("migrate", verbosity=0)
    names = {"__name__": "sample", **given_names()}
    for number, (language, text) in enumerate(samples(page), 1):
        if language == "python":
            exec(compile(text, f"{page.name}, block {number}", "exec"), names)
            with override_settings(CELERY_SAFEGUARDS=names.pop("CELERY_SAFEGUARDS", {})):
                call_command("check", fail_level="WARNING")
    app.finalize()
    exec(afterwards, names)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), sys.argv[2])
