from typing import Any

from django.db import migrations, models


def compare_text_exactly(apps: Any, schema_editor: Any) -> None:
    """MySQL's default collations take task "aB" for task "ab", and one namespace for another."""
    if schema_editor.connection.vendor == "mysql":
        for table in ("heartbeat", "revocation", "message"):
            name = f"celery_safeguards_{table}"
            if name not in schema_editor.connection.introspection.table_names():
                continue  # A router kept it out of this database.
            schema_editor.execute(
                f"ALTER TABLE {name} CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"
            )


def store_bodies_uncompressed(apps: Any, schema_editor: Any) -> None:
    """Most rows live for a millisecond, and PostgreSQL takes longer than that to compress one."""
    name, connection = "celery_safeguards_message", schema_editor.connection
    if connection.vendor == "postgresql" and name in connection.introspection.table_names():
        schema_editor.execute(
            f"ALTER TABLE {name} ALTER body SET STORAGE EXTERNAL, "
            "ALTER envelope SET STORAGE EXTERNAL"
        )


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Heartbeat",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("namespace", models.CharField(max_length=100)),
                ("hostname", models.CharField(max_length=255)),
                ("abilities", models.TextField()),
                ("seen_at", models.BigIntegerField()),
            ],
            options={
                "db_table": "celery_safeguards_heartbeat",
                "default_permissions": (),
            },
        ),
        migrations.CreateModel(
            name="Revocation",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("namespace", models.CharField(max_length=100)),
                ("scope", models.TextField()),
                ("cutoff", models.BigIntegerField()),
                ("covers_unstamped", models.BooleanField()),
            ],
            options={
                "db_table": "celery_safeguards_revocation",
                "permissions": (("revoke_scope", "Can revoke a scope"),),
                "default_permissions": ("view",),
                "indexes": [models.Index(fields=["namespace", "cutoff"], name="safeguards_cutoff")],
            },
        ),
        migrations.CreateModel(
            name="Start",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("copy", models.BigIntegerField()),
                ("started_at", models.BigIntegerField()),
            ],
            options={
                "db_table": "celery_safeguards_start",
                "default_permissions": (),
                "indexes": [models.Index(fields=["started_at"], name="safeguards_started")],
            },
        ),
        migrations.CreateModel(
            name="StoredMessage",
            fields=[
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("format", models.SmallIntegerField()),
                ("namespace", models.CharField(max_length=100)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("waiting", "waiting"),
                            ("held", "held"),
                            ("parked", "parked"),
                            ("failed", "failed"),
                        ],
                        max_length=7,
                    ),
                ),
                ("task", models.CharField(max_length=255)),
                ("task_id", models.CharField(max_length=255)),
                ("queue", models.CharField(max_length=255)),
                ("shape", models.CharField(max_length=255)),
                ("reason", models.TextField()),
                ("attempts", models.IntegerField()),
                ("created_at", models.BigIntegerField()),
                ("due_at", models.BigIntegerField(null=True)),
                ("owner", models.BigIntegerField(null=True)),
                ("size", models.BigIntegerField()),
                ("marks", models.TextField()),
                ("envelope", models.TextField()),
                ("body", models.BinaryField()),
            ],
            options={
                "verbose_name": "message",
                "db_table": "celery_safeguards_message",
                "permissions": (
                    ("view_arguments", "Can view task arguments"),
                    ("replay_message", "Can replay message"),
                    ("discard_message", "Can discard message"),
                ),
                "default_permissions": ("view",),
                "indexes": [
                    models.Index(fields=["namespace", "due_at", "id"], name="safeguards_due"),
                    models.Index(
                        fields=["namespace", "state", "task", "queue", "created_at"],
                        name="safeguards_summary",
                    ),
                    models.Index(fields=["task_id"], name="safeguards_task_id"),
                ],
            },
        ),
        migrations.RunPython(
            compare_text_exactly,
            migrations.RunPython.noop,
            atomic=False,
            hints={"model_name": "storedmessage"},
        ),
        migrations.RunPython(
            store_bodies_uncompressed,
            migrations.RunPython.noop,
            hints={"model_name": "storedmessage"},
        ),
        migrations.CreateModel(
            name="Overview",
            fields=[],
            options={
                "verbose_name_plural": "overview",
                "proxy": True,
                "default_permissions": (),
                "indexes": [],
                "constraints": [],
            },
            bases=("celery_safeguards.storedmessage",),
        ),
    ]
