"""Django's private names, mostly for making a connection as the user's are, and hooking into it."""

import logging
from collections.abc import Callable, Collection, Mapping
from types import FrameType, SimpleNamespace
from typing import Any, TypeAlias

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model
from django.db.transaction import Atomic
from django.db.utils import load_backend
from django.dispatch import Signal

Connection: TypeAlias = BaseDatabaseWrapper

#: An attribute of a connection while `capture_tasks` hides a `TestCase`'s transaction.
HIDES_TEST_CASE = "safeguards_hides_test_case"
#: What `db.transactions` wraps on a connection, for as long as something waits for its commit.
TRANSACTION_METHODS = (
    "commit",
    "rollback",
    "close",
    "savepoint",
    "savepoint_rollback",
    "set_autocommit",
)
#: The functions that call `on_commit` callbacks, each with its variable for the one that it calls.
CALLBACK_RUNNERS = {"run_and_clear_commit_hooks": "func", "captureOnCommitCallbacks": "callback"}


def restorer(target: object, names: Collection[str]) -> Callable[[], None]:
    """What puts these attributes of one instance back as they are now."""
    own = vars(target)
    earlier = {name: own[name] for name in names if name in own}

    def restore() -> None:
        for name in names:
            own.pop(name, None)
        own.update(earlier)

    return restore


def shadow(target: object, attributes: Mapping[str, object]) -> None:
    vars(target).update(attributes)


def unproxied(connection: Connection) -> Connection:
    """Some test suites make one alias a proxy of another's connection."""
    real: Connection = connection.ops.connection
    return real


def driver_of(connection: Connection) -> Any:
    """The driver's module."""
    return connection.Database  # type: ignore[attr-defined]


def is_pooled(settings: Mapping[str, Any]) -> bool:
    return bool(settings["OPTIONS"].get("pool")) or "pool" in settings["ENGINE"]


def make_unpooled(alias: str, defaults: Mapping[str, Mapping[str, object]]) -> Connection:
    """A closed connection that logs in as the user's do, and takes nothing from their pool.

    `defaults` has further `OPTIONS` for each vendor. A pool that we opened would break the
    processes that are forked later, and a connection that we kept would be missing from it.
    """
    settings: dict[str, Any] = dict(connections.settings[alias])
    engine = load_backend(settings["ENGINE"]).DatabaseWrapper
    settings["OPTIONS"] = {**defaults.get(engine.vendor, {}), **settings["OPTIONS"]}
    pool = settings["OPTIONS"].pop("pool", None)
    connection: Connection = engine(settings, alias)
    if "pool" in settings["ENGINE"]:
        connection = _without_engines_pool(connection)
    if isinstance(pool, Mapping) and "connection_class" in pool:  # It may supply a token.
        driver = {**vars(driver_of(connection)), "connect": pool["connection_class"].connect}
        shadow(connection, {"Database": SimpleNamespace(**driver)})
    connection.inc_thread_sharing()
    return connection


def _without_engines_pool(pooled: Connection) -> Connection:
    """Django's own class under a third party's, with the third party's parameters."""

    def get_connection_params() -> dict[str, object]:
        # Names in capitals, such as MAX_CONNS, are for the pool.
        params = pooled.get_connection_params()
        return {name: value for name, value in params.items() if not name.isupper()}

    plain = next(base for base in type(pooled).__mro__ if base.__module__.startswith("django."))
    connection: Connection = plain(pooled.settings_dict, pooled.alias)
    shadow(connection, {"get_connection_params": get_connection_params})
    return connection


def keep_thread_off_pools() -> None:
    """For a thread of a worker's main process that runs the user's code, such as errbacks."""
    for alias in connections:
        if is_pooled(connections.settings[alias]):
            connections[alias] = make_unpooled(alias, {})


def before_next_connect(connection: Connection, donor: Callable[[], Connection | None]) -> None:
    """When `connection` next connects, let it take over the session of the one from `donor`."""
    if "get_new_connection" in vars(connection):
        return

    def get_new_connection(params: dict[str, object]) -> object:
        restore()
        if (given := donor()) is None:
            return connection.get_new_connection(params)
        session, given.connection = given.connection, None
        if connection.vendor == "postgresql":  # Its `get_new_connection` would have set this.
            vars(connection)["isolation_level"] = vars(given)["isolation_level"]
        return session

    restore = restorer(connection, ["get_new_connection"])
    shadow(connection, {"get_new_connection": get_new_connection})


def before_next_use(connection: Connection, wait: Callable[[], object]) -> None:
    """Make the next query or `close` wait, since another thread has a query outstanding."""

    def waiting(name: str) -> Callable[[], object]:
        def method() -> object:
            wait()
            restore()
            return getattr(connection, name)()

        return method

    names = ("ensure_connection", "is_usable", "close")
    restore = restorer(connection, names)
    shadow(connection, {name: waiting(name) for name in names})


def after_next_commit_hooks(connection: Connection, call: Callable[[], None]) -> None:
    """Make a call once Django has run the `on_commit` callbacks, even if one of them raises."""

    def run_and_clear_commit_hooks() -> None:
        restore()
        try:
            connection.run_and_clear_commit_hooks()
        finally:
            call()

    restore = restorer(connection, ["run_and_clear_commit_hooks"])
    shadow(connection, {"run_and_clear_commit_hooks": run_and_clear_commit_hooks})


def last_on_commit(connection: Connection) -> object:
    return connection.run_on_commit[-1][1] if connection.run_on_commit else None


def on_commit_callbacks(connection: Connection) -> list[object]:
    return [entry[1] for entry in connection.run_on_commit]


def callback_run_by(frame: FrameType) -> object:
    """The `on_commit` callback that this frame is calling, or None."""
    variable = CALLBACK_RUNNERS.get(frame.f_code.co_name)
    return frame.f_locals.get(variable) if variable else None


def is_of_test_case(block: Atomic) -> bool:
    return bool(block._from_testcase)  # type: ignore[attr-defined]


def is_in_test_case(connection: Connection) -> bool:
    """Whether its outermost `atomic` block is a `TestCase`'s."""
    blocks: list[Any] = connection.atomic_blocks
    return bool(blocks and blocks[0]._from_testcase)


def is_wrapped_by_test(connection: Connection) -> bool:
    """The same, also while `capture_tasks` hides that block."""
    return is_in_test_case(connection) or HIDES_TEST_CASE in vars(connection)


def is_banned_by_test(connection: Connection) -> bool:
    """Whether a `SimpleTestCase`, or pytest-django, forbids queries just now."""
    blocker = getattr(connection.ensure_connection, "__module__", None) or ""
    return "DatabaseFailure" in type(connection.cursor).__name__ or "pytest_django" in blocker


def is_ban_by_test(connection: Connection, error: Exception) -> bool:
    """Django's runner bans a new connection too, and only its error shows that."""
    return type(error).__name__ == "DatabaseOperationForbidden" or is_banned_by_test(connection)


def is_tests_own(connection: Connection) -> bool:
    """Whether a test forbids it, or has it in memory, where a thread of ours would lock tables."""
    in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()  # type: ignore[attr-defined]
    return in_memory or is_banned_by_test(connection)


def stay_closed(connection: Connection) -> None:
    """Or the end of the `atomic` block would connect again, to a database that may hang."""
    if connection.connection is None:
        connection.closed_in_transaction = True


def commit_unannounced(connection: Connection) -> None:
    """A COMMIT that passes by Django's hooks and ours."""
    connection._commit()  # type: ignore[attr-defined]


def alias_of(row: Model) -> str:
    """The database that a row was read from."""
    return str(row._state.db)


class RobustSignal(Signal):
    def _log_robust_failure(self, receiver: object, err: Exception) -> None:
        # Django's own raises for a receiver with no `__qualname__`, such as a partial.
        name = getattr(receiver, "__qualname__", type(receiver).__qualname__)
        logger = logging.getLogger("celery_safeguards")
        logger.error("The signal receiver %s raised an error.", name, exc_info=err)
