from django.db import migrations, models


class Migration(migrations.Migration):
    """The defaults are the database's, since release 0.1 goes on writing during a deploy."""

    dependencies = (("celery_safeguards", "0001_initial"),)

    operations = (
        migrations.AddField("heartbeat", "origin", models.CharField(max_length=100, db_default="")),
        migrations.AddField(
            "storedmessage", "origin", models.CharField(max_length=100, db_default="")
        ),
        migrations.AddIndex(
            "storedmessage",
            models.Index(
                fields=["namespace", "origin", "due_at", "id"], name="safeguards_origin_due"
            ),
        ),
        migrations.RemoveIndex("storedmessage", "safeguards_due"),
        # Last: `db.schema` looks for it, and MySQL commits each step by itself.
        migrations.AddField("storedmessage", "in_doubt", models.BooleanField(db_default=False)),
    )
