"""Whether a database has our tables, where they are, and what our queries must run in there."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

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

# Each gives the schema's prefix, whether statements are stricter than READ COMMITTED, and whether
# the database is read-only. The first migration creates the table of messages last.
_DESCRIBE = {
    # The caller may have set the search path for one transaction, so the session's counts too.
    "postgresql": r"""
        SELECT quote_ident(nspname) || '.',
            current_setting('default_transaction_isolation') <> 'read committed',
            current_setting('transaction_read_only') = 'on'
        FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = %s AND (pg_table_is_visible(pg_class.oid) OR nspname IN (
            SELECT replace(regexp_split_to_table(replace(reset_val, '"', ''), '\s*,\s*'),
                '$user', session_user)
            FROM pg_settings WHERE name = 'search_path'))
        ORDER BY pg_table_is_visible(pg_class.oid) DESC LIMIT 1""",
    "mysql": "SELECT '', 0, @@read_only FROM information_schema.tables "
    "WHERE table_schema = DATABASE() AND table_name = %s",
    "sqlite": "SELECT '', 0, (SELECT * FROM pragma_query_only) FROM sqlite_master WHERE name = %s",
}


@dataclass(frozen=True)
class Schema:
    #: What goes before a table's name.
    prefix: str
    #: Whether a statement outside a transaction is stricter than READ COMMITTED.
    is_strict: bool


_known: dict[tuple[str, ...], Schema] = {}


class NotMigrated(RuntimeError):
    def __init__(self, alias: str) -> None:
        super().__init__(
            f"Database {alias!r} has no celery_safeguards tables. "
            f"Run `manage.py migrate celery_safeguards --database {alias}`."
        )

    def __reduce__(self) -> tuple[object, ...]:
        return RuntimeError, self.args


def may_hold_rows(connection: Connection) -> bool:
    """Whether, going by the settings alone, a database should have our tables."""
    if connection.vendor not in sql.VENDORS:
        return False
    return connection.alias == conf.settings().database or (
        not connection.settings_dict["TEST"]["MIRROR"]
        and router.allow_migrate(connection.alias, "celery_safeguards", model_name="storedmessage")
    )


def find(connection: Connection) -> Schema | None:
    """None if we can keep no rows in this database. Only a schema that is found is remembered."""
    key = (connection.alias, connection.settings_dict["NAME"])
    if key not in _known and may_hold_rows(connection):
        for prefix, is_strict, is_read_only in sql.fetch(
            connection, _DESCRIBE[connection.vendor], [MESSAGES]
        ):
            if not is_read_only or connection.alias == conf.settings().database:
                _known[key] = Schema(prefix.replace("%", "%%"), bool(is_strict))
    return _known.get(key)


def is_ready(connection: Connection) -> bool:
    return find(connection) is not None


def require(connection: Connection) -> Schema:
    if (found := find(connection)) is None:
        raise NotMigrated(connection.alias)
    return found


def table(connection: Connection, name: str) -> str:
    """A table's name with its schema, so that the caller's search path does not matter."""
    return require(connection).prefix + name


def isolation(connection: Connection) -> AbstractContextManager[None]:
    """What our queries run in, so that they harm no transaction of the user's."""
    is_postgresql = connection.vendor == "postgresql"
    if not sql.is_idle(connection):  # Elsewhere, a failed statement aborts nothing.
        return sql.savepoint(connection) if is_postgresql else nullcontext()
    if sql.in_transaction(connection) or ((found := find(connection)) and found.is_strict):
        return sql.transaction(connection)
    return nullcontext()


@receiver(post_migrate)
def forget(**_: object) -> None:
    _known.clear()
