"""Whether a database has our tables, where they are, and what our queries must run in there."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from django.db import connections, router
from django.db.models.signals import post_migrate
from django.dispatch import receiver

from celery_safeguards import conf
from celery_safeguards.db import sql
from celery_safeguards.db.sql import Connection
from celery_safeguards.utils.text import digest

MESSAGES = "celery_safeguards_message"
REVOCATIONS = "celery_safeguards_revocation"
HEARTBEATS = "celery_safeguards_heartbeat"
WORKERS = "celery_safeguards_worker"
OBSERVATIONS = "celery_safeguards_observation"
STARTS = "celery_safeguards_start"
PAUSES = "celery_safeguards_pause"
SCOPE_INDEX = "celery_safeguards_scope"

# Each gives the schema's prefix, whether statements are stricter than READ COMMITTED, whether the
# database is read-only, and whether the table has a column. The table of messages is changed last.
_DESCRIBE = {
    # The caller may have set the search path for one transaction, so the session's counts too.
    "postgresql": r"""
        SELECT quote_ident(nspname) || '.',
            current_setting('default_transaction_isolation') <> 'read committed',
            current_setting('transaction_read_only') = 'on',
            EXISTS (SELECT FROM pg_attribute WHERE attrelid = pg_class.oid AND attname = %s)
        FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = %s AND (pg_table_is_visible(pg_class.oid) OR nspname IN (
            SELECT replace(regexp_split_to_table(replace(reset_val, '"', ''), '\s*,\s*'),
                '$user', session_user)
            FROM pg_settings WHERE name = 'search_path'))
        ORDER BY pg_table_is_visible(pg_class.oid) DESC LIMIT 1""",
    "mysql": """
        SELECT '', 0, @@read_only, MAX(column_name = %s) FROM information_schema.columns
        WHERE table_schema = DATABASE() AND table_name = %s HAVING COUNT(*) > 0""",
    "sqlite": """
        SELECT '', 0, (SELECT * FROM pragma_query_only), name = %s AS has_column
        FROM pragma_table_info(%s) ORDER BY has_column DESC LIMIT 1""",
}
_NEWEST_COLUMN = "in_doubt"


@dataclass(frozen=True)
class Schema:
    #: What goes before a table's name.
    prefix: str
    #: Whether a statement outside a transaction is stricter than READ COMMITTED.
    is_strict: bool
    #: Whether every migration has run. Cutoffs and starts need only the first.
    is_current: bool
    #: It differs in a restored dump, and stays through a restart.
    identity: str


_known: dict[tuple[str, ...], Schema] = {}


class NotMigrated(RuntimeError):
    def __init__(self, alias: str, is_old: bool = False) -> None:
        lack = (
            "lacks a migration of celery_safeguards"
            if is_old
            else "has no celery_safeguards tables"
        )
        super().__init__(
            f"Database {alias!r} {lack}. "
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


def find(connection: Connection, *, current: bool = False) -> Schema | None:
    """None if this database has no tables for us. Only what is found is remembered."""
    key = (connection.alias, connection.settings_dict["NAME"])
    if (found := _known.get(key)) and (found.is_current or not current):
        return found
    if not may_hold_rows(connection):
        return None
    described = sql.fetch(connection, _DESCRIBE[connection.vendor], [_NEWEST_COLUMN, MESSAGES])
    for prefix, is_strict, is_read_only, is_current in described:
        if not is_read_only or connection.alias == conf.settings().database:
            identity = digest(*_identity(connection, prefix))
            found = Schema(prefix.replace("%", "%%"), bool(is_strict), bool(is_current), identity)
            _known[key] = found
    return found if found and (found.is_current or not current) else None


def _identity(connection: Connection, prefix: str) -> Sequence[object]:
    if connection.vendor == "sqlite":
        path = sql.fetch(connection, "SELECT file FROM pragma_database_list WHERE seq = 0")[0][0]
        return [path, os.stat(path).st_ino] if path else [connection.alias]
    if connection.vendor == "mysql":  # MariaDB has no id for a server.
        server = "UNIX_TIMESTAMP(create_time)" if sql.is_mariadb(connection) else "@@server_uuid"
        statement = (
            f"SELECT {server}, DATABASE() FROM information_schema.tables "
            "WHERE table_schema = DATABASE() AND table_name = %s"
        )
        return list(map(str, sql.fetch(connection, statement, [STARTS])[0]))
    # A refused call would abort the caller's transaction.
    [(database, may_ask)] = sql.fetch(
        connection,
        "SELECT int8(oid), has_function_privilege('pg_control_system()', 'EXECUTE') "
        "FROM pg_database WHERE datname = current_database()",
    )
    statement = "SELECT system_identifier FROM pg_control_system()"
    return [may_ask and sql.fetch(connection, statement)[0][0], database, prefix]


def address(alias: str) -> tuple[str, ...]:
    """The same for two aliases of one database, as far as their settings show it."""
    given = connections[alias].settings_dict
    return (
        *(str(given[name]) for name in ("ENGINE", "HOST", "PORT", "NAME", "USER")),
        *(str(given["OPTIONS"].get(name)) for name in ("options", "service", "read_default_file")),
    )


def aliases() -> list[str]:
    """Those that may hold rows, the main one first, and one for each database."""
    by_address = {address(main := conf.settings().database): main}
    for alias in connections:
        if may_hold_rows(connections[alias]):
            by_address.setdefault(address(alias), alias)
    return list(by_address.values())


def is_ready(connection: Connection) -> bool:
    return find(connection, current=True) is not None


def require(connection: Connection, *, current: bool = True) -> Schema:
    if (found := find(connection, current=current)) is None:
        raise NotMigrated(connection.alias, is_old=find(connection) is not None)
    return found


def table(connection: Connection, name: str) -> str:
    """A table's name with its schema, so that the caller's search path does not matter."""
    return require(connection, current=name not in (REVOCATIONS, STARTS)).prefix + name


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
