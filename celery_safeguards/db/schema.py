"""Whether a database has our tables. Asked beforehand: a failed INSERT aborts its transaction."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from django.db import router
from django.db.models.signals import post_migrate
from django.dispatch import receiver

from celery_safeguards import conf
from celery_safeguards.db import sql
from celery_safeguards.db.sql import Connection

MESSAGES = "celery_safeguards_message"
REVOCATIONS = "celery_safeguards_revocation"
HEARTBEATS = "celery_safeguards_heartbeat"
STARTS = "celery_safeguards_start"

_EXISTS = {
    "postgresql": "SELECT 1 WHERE to_regclass(%s) IS NOT NULL",
    "mysql": "SELECT 1 FROM information_schema.tables "
    "WHERE table_schema = DATABASE() AND table_name = %s",
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name = %s",
}
_READ_ONLY = {
    "postgresql": "SELECT current_setting('transaction_read_only') = 'on'",
    "mysql": "SELECT @@read_only",
    "sqlite": "PRAGMA query_only",
}
_ready: set[tuple[str, str]] = set()


class NotMigrated(RuntimeError):
    def __init__(self, alias: str) -> None:
        super().__init__(
            f"Database {alias!r} has no celery_safeguards tables. "
            f"Run `manage.py migrate celery_safeguards --database {alias}`."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return RuntimeError, self.args


def may_hold_rows(connection: Connection) -> bool:
    """Whether, going by the settings alone, a database should have our tables."""
    if connection.vendor not in sql.VENDORS:
        return False
    return connection.alias == conf.settings().database or (
        not connection.settings_dict["TEST"]["MIRROR"]
        and router.allow_migrate(connection.alias, "celery_safeguards", model_name="storedmessage")
    )


def is_ready(connection: Connection) -> bool:
    """Whether we can keep rows in this database. Only a yes is remembered."""
    database = (connection.alias, connection.settings_dict["NAME"])
    if database in _ready:
        return True
    # The migration creates this table last.
    if not (
        may_hold_rows(connection) and sql.fetch(connection, _EXISTS[connection.vendor], [MESSAGES])
    ):
        return False
    is_main = connection.alias == conf.settings().database
    if not is_main and sql.fetch(connection, _READ_ONLY[connection.vendor])[0][0]:
        return False
    _ready.add(database)
    return True


def require(connection: Connection) -> None:
    if not is_ready(connection):
        raise NotMigrated(connection.alias)


@receiver(post_migrate)
def forget(**_: Any) -> None:
    _ready.clear()


def isolation(connection: Connection) -> AbstractContextManager[None]:
    """What our queries run in, so that they leave no transaction open."""
    is_manual = sql.is_idle(connection) and sql.in_transaction(connection)
    return sql.transaction(connection) if is_manual else nullcontext()
