"""All that a test can choose about a deployment."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any


@dataclass(frozen=True)
class Options:
    # For the whole deployment.
    database: str = "postgres"  # or psycopg2, pool, pgbouncer, mysql, sqlite
    aliases: Sequence[str] = ()  # further databases of the same kind
    broker: str = "redis"  # or rabbitmq, quorum, sqs, sqlite
    backend: str | None = "auto"  # or redis, sqlite, rpc, None; auto is redis unless on sqlite
    proxied: Sequence[str] = ()  # "database", "broker"
    hangs: Sequence[str] = ()  # those that the test holds up in another way, as by a lock
    append_only: bool = False  # Redis keeps its data across a restart
    migrated: bool = True  # False leaves out the plugin's tables, and only those

    # These can also be given to one worker, producer or command.
    release: str = "new"
    tasks: Sequence[ModuleType | str] = ()
    plugin: bool = True  # False is stock Celery
    bootstep: bool = True
    admin: bool = False
    apps: Sequence[str] = ()  # further INSTALLED_APPS
    safeguards: dict[str, Any] = field(default_factory=dict)  # CELERY_SAFEGUARDS
    celery: dict[str, Any] = field(default_factory=dict)  # by their lower-case names
    app_class: str = "celery.Celery"
    app_options: dict[str, Any] = field(default_factory=dict)  # for Celery(): amqp, task_cls
    database_settings: dict[str, Any] = field(default_factory=dict)  # into each of DATABASES
    settings: dict[str, Any] = field(default_factory=dict)  # any Django setting
    env: dict[str, str] = field(default_factory=dict)
    python: str = sys.executable  # of workers, producers and `manage`

    def but(self, **changes: Any) -> "Options":
        """A copy with these changes. Dictionaries are merged."""
        return dataclasses.replace(self, **merge(vars(self), changes))

    @property
    def never_hung(self) -> tuple[str, ...]:
        """See `project.time_outs`. Benchmarks, and another release, keep their defaults."""
        if not self.plugin or "PYTEST_VERSION" not in os.environ or "PYTHONPATH" in self.env:
            return ()
        has_no_login = ["database"] if self.database == "sqlite" else []
        return tuple({"database", "broker"} - {*self.proxied, *self.hangs, *has_no_login})

    @property
    def result_backend(self) -> str | None:
        if self.backend != "auto":
            return self.backend
        return "sqlite" if self.broker == "sqlite" else "redis"


def merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_are_dicts = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both_are_dicts else value
    return merged
