"""The databases that can hold messages, and the app that they are read for."""

import getpass
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import TypeVar

import kombu
from django.db import Error
from django.urls import get_script_prefix, set_script_prefix

from celery_safeguards import conf
from celery_safeguards.compat.celery import current_app
from celery_safeguards.db import rows, schema, sql
from celery_safeguards.db.connections import Database
from celery_safeguards.relay.ownership import Environment, Origin
from celery_safeguards.utils.protocols import App
from celery_safeguards.utils.text import describe
from celery_safeguards.utils.threads import Job

R = TypeVar("R")

BROKER_TIMEOUT = 2


class OperationError(Exception):
    """Why an operation cannot be done, in words for the person who asked for it."""


class Storage:
    """The databases that have our tables.

    A database that is down is left out, unless it is the main one. `actor` is who the history
    names for what is done: by default, the shell's user.
    """

    def __init__(self, actor: str | None = None) -> None:
        self.actor = actor or _shell_user()
        self.app = current_app()
        self.namespace = conf.namespace(self.app)
        self.main_alias = conf.settings().database
        self.main = Database(self.main_alias)
        with reporting_database_errors():
            self.main.run(schema.require)
        self._owned: dict[tuple[str, str], bool | None] = {}
        self.databases = {self.main_alias: self.main}
        #: Each alias that could not be read, and why.
        self.unreachable: dict[str, str] = {}
        for alias in schema.aliases()[1:]:
            database = Database(alias)
            try:
                # `is_ready` remembers its answer, so it alone would not show an outage.
                database.run(sql.fetch, "SELECT 1")
                if database.run(schema.is_ready):
                    self.databases[alias] = database
            except Error as error:
                self.unreachable[alias] = describe(error)

    @cached_property
    def environment(self) -> Environment:
        return Environment(self.app)

    @cached_property
    def broker_error(self) -> str | None:
        """Why the broker cannot be reached from here, if so."""

        def connect() -> None:
            with broker_connection(self.app) as connection:
                connection.default_channel  # noqa: B018

        try:
            ask_broker(connect)
        except Exception as error:
            return describe(error)
        return None

    def owns(self, alias: str, origin: str, namespace: str | None = None) -> bool | None:
        """None if the broker cannot be asked. Another app's rows are for its operator to judge."""
        if namespace not in (None, self.namespace):
            return True
        if (alias, origin) not in self._owned:
            self._owned[alias, origin] = self.environment.owns(self.databases[alias], origin)
        return self._owned[alias, origin]

    def is_copy(self, alias: str, origin: str) -> bool:
        identity = self.databases[alias].run(schema.require).identity
        return Origin.load(origin).is_copied_to(alias, identity)

    @property
    def left_origins(self) -> list[tuple[str, str, str]]:
        """The (alias, namespace, origin) of our namespace's rows that are another environment's."""
        return [
            (alias, self.namespace, origin)
            for alias, database in self.databases.items()
            for origin in database.run(rows.origins, self.namespace)
            if self.owns(alias, origin) is False
        ]

    def now(self) -> int:
        return self.main.clock()

    def warnings(self) -> list[str]:
        return [
            f"Database {alias!r} cannot be read, so its messages are left out ({error})."
            for alias, error in self.unreachable.items()
        ]


def _shell_user() -> str:
    try:
        return f"{os.environ.get('SUDO_USER') or getpass.getuser()} (shell)"
    except (ImportError, KeyError, OSError):  # A container's user may have no name.
        return "someone (shell)"


@contextmanager
def reporting_database_errors() -> Iterator[None]:
    try:
        yield
    except schema.NotMigrated as error:
        raise OperationError(str(error)) from None
    except Error as error:
        raise OperationError(f"The database did not answer ({describe(error)}).") from error


@contextmanager
def broker_connection(app: App) -> Iterator[kombu.Connection]:
    """Raises at once if the broker is away."""
    with app.connection_for_write(connect_timeout=BROKER_TIMEOUT) as connection:
        yield connection.ensure_connection(max_retries=0)


def ask_broker(question: Callable[[], R]) -> R:
    """A broker that hangs must not hang the report that says so."""
    if not (job := Job(question).start()).wait(2 * BROKER_TIMEOUT):
        raise TimeoutError("the broker did not answer in time")
    return job.result()


@cache
def load_tasks(app: App) -> None:
    """Import the project's task modules, as a worker does."""
    prefix = get_script_prefix()
    try:
        app.loader.import_default_modules()
    finally:
        set_script_prefix(prefix)  # Celery calls `django.setup()`, which resets the request's.
