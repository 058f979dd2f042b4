from django.contrib import admin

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
    actions = ["resume", "pause", "cancel", "preview"]

    @admin.action(description="Start or resume", permissions=["change"])
    def resume(self, request, campaigns):
        for campaign in campaigns:
            actions.resume(campaign.pk)

    @admin.action(description="Pause", permissions=["change"])
    def pause(self, request, campaigns):
        for campaign in campaigns:
            actions.pause(campaign.pk)

    @admin.action(description="Cancel", permissions=["change"])
    def cancel(self, request, campaigns):
        for campaign in campaigns:
            actions.cancel(campaign.pk)

    @admin.action(description="Send me a preview", permissions=["view"])
    def preview(self, request, campaigns):
        for campaign in campaigns:
            send_preview.delay(campaign.pk, request.user.email)
