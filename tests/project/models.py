from django.db import models


class Item(models.Model):
    """The application data that tests write in their transactions."""

    name = models.CharField(max_length=100, default="")
    state = models.CharField(max_length=20, default="")
    value = models.IntegerField(default=0)
