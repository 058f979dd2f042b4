"""The tables. Times are microseconds since 1970 on the database's clock."""

from typing import ClassVar

from django.db import models
from django.db.models.expressions import RawSQL

from celery_safeguards.db.rows import State
from celery_safeguards.db.sql import without_index


class StoredMessage(models.Model):
    """A task's message and its fate. `lifecycle` says how a row changes."""

    id = models.BigIntegerField(primary_key=True)
    format = models.SmallIntegerField()
    namespace = models.CharField(max_length=100)
    # The database and the broker that it belongs to: see `relay.ownership`.
    origin = models.CharField(max_length=100, db_default="")
    state = models.CharField(max_length=9, choices=[(s, s) for s in (*State.ALL, State.PASSED)])
    # Printable copies, for looking things up. The exact values are in the envelope.
    task = models.CharField(max_length=255)
    task_id = models.CharField(max_length=255)
    queue = models.CharField(max_length=255)
    shape = models.CharField(max_length=255)
    reason = models.TextField()
    # What an errored task raised. It may quote arguments.
    error = models.CharField(max_length=1000, db_default="")
    parent_id = models.CharField(max_length=255, db_default="")
    attempts = models.IntegerField()
    # How long before `created_at`, its commit, the task was called.
    called_ago = models.BigIntegerField(db_default=0)
    created_at = models.BigIntegerField()
    # When a relay may take the row: never, if null. While it has an owner, the end of the lease.
    due_at = models.BigIntegerField(null=True)
    owner = models.BigIntegerField(null=True)
    # Whether the broker may have had it already.
    in_doubt = models.BooleanField(db_default=False)
    # The delivery that has started the task, or whoever has ended it. Any other is a copy.
    claim = models.BigIntegerField(null=True)
    # The worker that holds or runs it, or one of `Holder`. Or the key of the scope that pauses it.
    worker = models.BigIntegerField(db_default=0)
    hostname = models.CharField(max_length=255, db_default="")
    if_lost = models.CharField(max_length=7, db_default="")
    # Whether a worker has had it from `queue`. Its copies in other queues then get other rows.
    pinned = models.BooleanField(db_default=False)
    once = models.BooleanField(db_default=False)
    # Whether its id was revoked through Celery.
    is_revoked = models.BooleanField(db_default=False)
    restarts = models.IntegerField(db_default=0)
    # How many were dropped since the claim. The broker may then have no message left.
    copies = models.IntegerField(db_default=0)
    # When it was last paused, and when the message that started was queued.
    paused_at = models.BigIntegerField(null=True)
    queued_at = models.BigIntegerField(null=True)
    started_at = models.BigIntegerField(null=True)
    # On a row that is to start again, it is a sign that the task's result may be an old one.
    ended_at = models.BigIntegerField(null=True)
    # When it was queued, claimed or ended. Later for an ended `once` task, which stays longer.
    aged_from = models.BigIntegerField(null=True)
    size = models.BigIntegerField()
    marks = models.TextField()
    envelope = models.TextField()
    body = models.BinaryField()

    class Meta:
        db_table = "celery_safeguards_message"
        verbose_name = "message"
        default_permissions = ("view",)
        permissions = (
            ("view_arguments", "Can view task arguments"),
            ("replay_message", "Can replay message"),
            ("discard_message", "Can discard message"),
        )
        indexes: ClassVar = [
            models.Index(
                fields=["namespace", "origin", "due_at", "id"], name="safeguards_origin_due"
            ),
            models.Index(
                fields=["namespace", "state", "task", "queue", "created_at"],
                name="safeguards_summary",
            ),
            models.Index(fields=["task_id"], name="safeguards_task_id"),
            models.Index(
                fields=["state", "namespace", "worker", "queue", "aged_from", "id"],
                name="safeguards_age",
            ),
        ]

    def __str__(self) -> str:
        return f"{self.task}[{self.task_id}]"


def has_state(state: str) -> RawSQL:
    """A filter for rows that are named by id: see `sql.without_index`."""
    return RawSQL(without_index("state = %s"), [state], models.BooleanField())


class Overview(StoredMessage):
    """No table: it gives the overview its place in the admin's menu."""

    class Meta:
        proxy = True
        verbose_name_plural = "overview"
        default_permissions = ()


class Revocation(models.Model):
    """A scope's cutoff."""

    # A digest of namespace and scope, since MySQL's collations take "aB" for "ab".
    id = models.CharField(primary_key=True, max_length=32)
    namespace = models.CharField(max_length=100)
    scope = models.TextField()
    cutoff = models.BigIntegerField()
    covers_unstamped = models.BooleanField()
    # When it last came to cover more. Release 0.1 does not say.
    written_at = models.BigIntegerField(db_default=0)

    class Meta:
        db_table = "celery_safeguards_revocation"
        default_permissions = ("view",)
        permissions = (("revoke_scope", "Can revoke a scope"),)
        indexes: ClassVar = [
            models.Index(fields=["namespace", "cutoff"], name="safeguards_cutoff"),
            models.Index(fields=["namespace", "written_at"], name="safeguards_cutoff_written"),
        ]

    def __str__(self) -> str:
        return self.scope


class Pause(models.Model):
    """A `pause` or a `resume`. A scope's last row counts: see `db.pauses`."""

    id = models.BigAutoField(primary_key=True)
    scope_key = models.BigIntegerField(db_index=True)
    namespace = models.CharField(max_length=100)
    scope = models.TextField()
    is_paused = models.BooleanField()
    made_at = models.BigIntegerField()

    class Meta:
        db_table = "celery_safeguards_pause"
        default_permissions = ("view",)
        permissions = (("pause_scope", "Can pause and resume a scope"),)
        indexes: ClassVar = [
            models.Index(fields=["namespace", "is_paused", "made_at"], name="safeguards_paused")
        ]

    def __str__(self) -> str:
        return self.scope


class ScopeEntry(models.Model):
    """That a message is in a scope: see `db.scope_index`."""

    id = models.BigIntegerField(primary_key=True)
    scope_key = models.BigIntegerField(db_index=True)
    row_id = models.BigIntegerField(db_index=True)

    class Meta:
        db_table = "celery_safeguards_scope"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.id)


class HistoryEntry(models.Model):
    """What a person did to a task or a scope: see `operations.history`."""

    id = models.BigAutoField(primary_key=True)
    namespace = models.CharField(max_length=100)
    action = models.CharField(max_length=8)
    # A task's id or a scope, and the number that it is looked up by.
    subject = models.TextField()
    subject_key = models.BigIntegerField(db_index=True)
    # The task's name, or the cutoff in words.
    detail = models.CharField(max_length=255)
    actor = models.CharField(max_length=255)
    made_at = models.BigIntegerField()

    class Meta:
        db_table = "celery_safeguards_history"
        verbose_name_plural = "history"
        default_permissions = ()
        indexes: ClassVar = [
            models.Index(fields=["namespace", "action", "made_at"], name="safeguards_history_age")
        ]

    def __str__(self) -> str:
        return f"{self.action} {self.subject}"


class Heartbeat(models.Model):
    """A worker, or a dedicated relay, and what it can run."""

    id = models.BigIntegerField(primary_key=True)
    namespace = models.CharField(max_length=100)
    origin = models.CharField(max_length=100, db_default="")
    hostname = models.CharField(max_length=255)
    abilities = models.TextField()
    seen_at = models.BigIntegerField()

    class Meta:
        db_table = "celery_safeguards_heartbeat"
        default_permissions = ()

    def __str__(self) -> str:
        return self.hostname


class Worker(models.Model):
    """A worker's process, or a relay's. Unlike its heartbeat, this stays until it has exited."""

    id = models.BigIntegerField(primary_key=True)
    namespace = models.CharField(max_length=100)
    origin = models.CharField(max_length=100)
    hostname = models.CharField(max_length=255)
    facts = models.TextField()
    seen_at = models.BigIntegerField()
    died_at = models.BigIntegerField(null=True)

    class Meta:
        db_table = "celery_safeguards_worker"
        default_permissions = ()

    def __str__(self) -> str:
        return self.hostname


class Observation(models.Model):
    """Something that was seen of a queue or of this database: see `db.observations`."""

    id = models.CharField(primary_key=True, max_length=32)
    subject = models.CharField(max_length=32, db_index=True)
    kind = models.CharField(max_length=10)
    at = models.BigIntegerField()
    amount = models.BigIntegerField()

    class Meta:
        db_table = "celery_safeguards_observation"
        default_permissions = ()

    def __str__(self) -> str:
        return self.kind


class Start(models.Model):
    """Release 0.1's record of `once=True` tasks. Its workers would hang without the table."""

    id = models.BigIntegerField(primary_key=True)
    copy = models.BigIntegerField()
    started_at = models.BigIntegerField()

    class Meta:
        db_table = "celery_safeguards_start"
        default_permissions = ()
        indexes: ClassVar = [models.Index(fields=["started_at"], name="safeguards_started")]

    def __str__(self) -> str:
        return str(self.id)
