from django.db import migrations, models


class Migration(migrations.Migration):
    """The defaults are the database's, since release 0.1 goes on writing during a deploy."""

    dependencies = (("celery_safeguards", "0001_initial"),)

    operations = (
        migrations.AddField("storedmessage", "in_doubt", models.BooleanField(db_default=False)),
    )
