from functools import partial
from typing import Any

from django.apps.registry import Apps
from django.db import migrations, models, router
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

STATES = "waiting held parked failed paused queued running succeeded errored revoked passed"
#: The models that have text, each with the end of its table's name.
WITH_TEXT = {
    "historyentry": "history",
    "storedmessage": "message",
    **{name: name for name in ("heartbeat", "pause", "revocation", "worker")},
}
FIELDS: dict[str, Any] = {
    "origin": models.CharField(max_length=100, db_default=""),
    "claim": models.BigIntegerField(null=True),
    "worker": models.BigIntegerField(db_default=0),
    "hostname": models.CharField(max_length=255, db_default=""),
    "if_lost": models.CharField(max_length=7, db_default=""),
    "pinned": models.BooleanField(db_default=False),
    "once": models.BooleanField(db_default=False),
    "is_revoked": models.BooleanField(db_default=False),
    "error": models.CharField(max_length=1000, db_default=""),
    "parent_id": models.CharField(max_length=255, db_default=""),
    "called_ago": models.BigIntegerField(db_default=0),
    "paused_at": models.BigIntegerField(null=True),
    "queued_at": models.BigIntegerField(null=True),
    "restarts": models.IntegerField(db_default=0),
    "copies": models.IntegerField(db_default=0),
    "started_at": models.BigIntegerField(null=True),
    "ended_at": models.BigIntegerField(null=True),
    "aged_from": models.BigIntegerField(null=True),
}


class RunStatements(migrations.RunPython):
    """For a function that only executes SQL, so that `sqlmigrate` prints that too."""

    reduces_to_sql = True


def store_text_exactly(model: str, apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """MySQL's defaults may refuse some characters, and ignore case and trailing spaces."""
    connection = schema_editor.connection
    is_here = router.allow_migrate_model(
        connection.alias, apps.get_model("celery_safeguards", model)
    )
    if connection.vendor != "mysql" or not is_here:
        return
    table = f"celery_safeguards_{WITH_TEXT[model]}"
    is_mariadb = connection.mysql_is_mariadb  # type: ignore[attr-defined]
    collation = "utf8mb4_nopad_bin" if is_mariadb else "utf8mb4_0900_bin"
    schema_editor.execute(
        f"ALTER TABLE {table} CONVERT TO CHARACTER SET utf8mb4 COLLATE {collation}"
    )


def store_bodies_uncompressed(apps: Apps, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """PostgreSQL takes longer to compress a large body than to write it, and few stay for long."""
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute(
            "ALTER TABLE celery_safeguards_message ALTER COLUMN body SET STORAGE EXTERNAL"
        )


class Migration(migrations.Migration):
    """The defaults are the database's, since release 0.1 goes on writing during a deploy."""

    dependencies = (("celery_safeguards", "0001_initial"),)

    operations = (
        migrations.CreateModel(
            "Worker",
            [
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("namespace", models.CharField(max_length=100)),
                ("origin", models.CharField(max_length=100)),
                ("hostname", models.CharField(max_length=255)),
                ("facts", models.TextField()),
                ("seen_at", models.BigIntegerField()),
                ("died_at", models.BigIntegerField(null=True)),
            ],
            {"db_table": "celery_safeguards_worker", "default_permissions": ()},
        ),
        migrations.CreateModel(
            "Observation",
            [
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("subject", models.CharField(max_length=32, db_index=True)),
                ("kind", models.CharField(max_length=10)),
                ("at", models.BigIntegerField()),
                ("amount", models.BigIntegerField()),
            ],
            {"db_table": "celery_safeguards_observation", "default_permissions": ()},
        ),
        migrations.CreateModel(
            "Pause",
            [
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("scope_key", models.BigIntegerField(db_index=True)),
                ("namespace", models.CharField(max_length=100)),
                ("scope", models.TextField()),
                ("is_paused", models.BooleanField()),
                ("made_at", models.BigIntegerField()),
            ],
            {
                "db_table": "celery_safeguards_pause",
                "default_permissions": ("view",),
                "permissions": (("pause_scope", "Can pause and resume a scope"),),
            },
        ),
        migrations.AddIndex(
            "pause",
            models.Index(fields=["namespace", "is_paused", "made_at"], name="safeguards_paused"),
        ),
        migrations.CreateModel(
            "ScopeEntry",
            [
                ("id", models.BigIntegerField(primary_key=True, serialize=False)),
                ("scope_key", models.BigIntegerField(db_index=True)),
                ("row_id", models.BigIntegerField(db_index=True)),
            ],
            {"db_table": "celery_safeguards_scope", "default_permissions": ()},
        ),
        migrations.CreateModel(
            "HistoryEntry",
            [
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("namespace", models.CharField(max_length=100)),
                ("action", models.CharField(max_length=8)),
                ("subject", models.TextField()),
                ("subject_key", models.BigIntegerField(db_index=True)),
                ("detail", models.CharField(max_length=255)),
                ("actor", models.CharField(max_length=255)),
                ("made_at", models.BigIntegerField()),
            ],
            {
                "db_table": "celery_safeguards_history",
                "verbose_name_plural": "history",
                "default_permissions": (),
            },
        ),
        migrations.AddIndex(
            "historyentry",
            models.Index(fields=["namespace", "action", "made_at"], name="safeguards_history_age"),
        ),
        migrations.AddField("revocation", "written_at", models.BigIntegerField(db_default=0)),
        migrations.AddIndex(
            "revocation",
            models.Index(fields=["namespace", "written_at"], name="safeguards_cutoff_written"),
        ),
        migrations.AddField("heartbeat", "origin", models.CharField(max_length=100, db_default="")),
        migrations.AlterField(
            "storedmessage",
            "state",
            models.CharField(max_length=9, choices=[(state, state) for state in STATES.split()]),
        ),
        *(migrations.AddField("storedmessage", name, field) for name, field in FIELDS.items()),
        migrations.AddIndex(
            "storedmessage",
            models.Index(
                fields=["namespace", "origin", "due_at", "id"], name="safeguards_origin_due"
            ),
        ),
        migrations.RemoveIndex("storedmessage", "safeguards_due"),
        migrations.AddIndex(
            "storedmessage",
            models.Index(
                fields=["state", "namespace", "worker", "queue", "aged_from", "id"],
                name="safeguards_age",
            ),
        ),
        RunStatements(
            store_bodies_uncompressed,
            migrations.RunPython.noop,
            hints={"model_name": "storedmessage"},
        ),
        *(
            RunStatements(
                partial(store_text_exactly, model),
                migrations.RunPython.noop,
                atomic=False,
                hints={"model_name": model},
            )
            for model in WITH_TEXT
        ),
        # Last: `db.schema` looks for it, and MySQL commits each step by itself.
        migrations.AddField("storedmessage", "in_doubt", models.BooleanField(db_default=False)),
    )
