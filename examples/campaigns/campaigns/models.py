from django.db import models


class State(models.TextChoices):
    STOPPED = "stopped"
    RUNNING = "running"
    PAUSED = "paused"
    CANCELLED = "cancelled"


class Campaign(models.Model):
    subject = models.CharField(max_length=200)
    body = models.TextField(blank=True)
    state = models.CharField(max_length=10, choices=State, default=State.STOPPED, editable=False)

    def __str__(self) -> str:
        return self.subject


class Recipient(models.Model):
    campaign = models.ForeignKey(Campaign, models.CASCADE, related_name="recipients")
    address = models.EmailField()
    sent_at = models.DateTimeField(null=True, editable=False)

    def __str__(self) -> str:
        return self.address
