from django.contrib import admin, messages

from campaigns import actions
from campaigns.models import Campaign, Recipient
from campaigns.tasks import send_preview


class RecipientInline(admin.TabularInline):
    model = Recipient
    readonly_fields = ["sent_at"]


@admin.register(Campaign)
class CampaignAdmin(admin.ModelAdmin):
    list_display = ["subject", "state"]
    inlines = [RecipientInline]
    actions = ["start", "pause", "resume", "stop", "cancel", "preview"]

    @admin.action(description="Start", permissions=["change"])
    def start(self, request, campaigns):
        self._apply(request, campaigns, actions.start, "started")

    @admin.action(description="Pause, and keep the queued mail", permissions=["change"])
    def pause(self, request, campaigns):
        self._apply(request, campaigns, actions.pause, "paused")

    @admin.action(description="Resume", permissions=["change"])
    def resume(self, request, campaigns):
        self._apply(request, campaigns, actions.resume, "resumed")

    @admin.action(description="Stop, to change the recipients", permissions=["change"])
    def stop(self, request, campaigns):
        self._apply(request, campaigns, actions.stop, "stopped")

    @admin.action(description="Cancel for good", permissions=["change"])
    def cancel(self, request, campaigns):
        self._apply(request, campaigns, actions.cancel, "cancelled")

    @admin.action(description="Send me a preview", permissions=["view"])
    def preview(self, request, campaigns):
        if not (address := request.user.email):
            self.message_user(request, "Give your user an email address first.", messages.ERROR)
            return
        for campaign in campaigns:
            send_preview.delay(campaign.pk, address)
            self.message_user(request, f"A preview of “{campaign}” is on its way to {address}.")

    def _apply(self, request, campaigns, action, done):
        for campaign in campaigns:
            if action(campaign.pk):
                self.message_user(request, f"“{campaign}” was {done}.")
            else:
                campaign.refresh_from_db()
                text = f"“{campaign}” was not {done}: it is {campaign.state}."
                self.message_user(request, text, messages.WARNING)
