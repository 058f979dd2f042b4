from django.db import models


class Counter(models.Model):
    """What a transaction updates. Each producer has its own, so none waits for a lock."""

    value = models.BigIntegerField(default=0)
