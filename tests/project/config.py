"""What the harness hands to each process of the project."""

import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CONFIG_VARIABLE = "TEST_PROJECT_CONFIG"


def _databases_in_memory() -> dict[str, dict[str, Any]]:
    return {
        alias: {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
        for alias in ("default", "other")
    }


@dataclass(frozen=True)
class Config:
    """The defaults are for pytest's own process, where the unit tests run."""

    name: str = "pytest"
    directory: Path | None = None
    release: str = "new"
    plugin: bool = True
    bootstep: bool = True
    admin: bool = True
    psycopg2: bool = False
    never_hung: tuple[str, ...] = ()
    apps: tuple[str, ...] = ()
    databases: dict[str, dict[str, Any]] = field(default_factory=_databases_in_memory)
    celery: dict[str, Any] = field(
        default_factory=lambda: {"broker_url": "memory://", "result_backend": "cache+memory://"}
    )
    app_class: str = "celery.Celery"
    app_options: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)


def _load() -> Config:
    path = os.environ.get(CONFIG_VARIABLE)
    return Config(**pickle.loads(Path(path).read_bytes())) if path else Config()


config = _load()
