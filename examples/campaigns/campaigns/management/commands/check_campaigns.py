from django.core.management.base import BaseCommand, CommandError

from campaigns import actions


class Command(BaseCommand):
    help = "Fail if a campaign is running with nothing queued. For cron, or a health check."

    def handle(self, *args: object, **options: object) -> None:
        if stalled := actions.stalled():
            ids = ", ".join(str(campaign.pk) for campaign in stalled)
            raise CommandError(f"Running, with nothing queued: campaigns {ids}.")
        self.stdout.write("Every running campaign has tasks.")
