"""Who is measured, and how each is set up."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tools.benchmarks.environments import python_with

ADAPTERS = "tools.benchmarks.project.adapters"


@dataclass(frozen=True)
class Contender:
    label: str
    adapter: str
    apps: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    #: What a rival's own environment adds to ours.
    requirements: tuple[str, ...] = ()
    #: Its producers only write rows, and its relay sends them all.
    needs_relay: bool = False
    #: The kind of task that it sends: a key of its adapter's `SENDERS`, or "group".
    kind: str = "task"
    app_class: str = "celery.Celery"
    #: What follows `python -m` to start its worker.
    worker: tuple[str, ...] = ("celery", "--app=tests.project", "worker")
    #: A program of its environment that runs beside its workers.
    companion: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    #: Its Redis needs an append-only file.
    append_only: bool = False
    min_python: tuple[int, ...] = ()

    @property
    def is_ours(self) -> bool:
        return self.adapter == "safeguards"

    def but(self, label: str = "", *, kind: str = "", **settings: Any) -> "Contender":
        """A variant, with `label` added to its name."""
        return replace(
            self,
            label=f"{self.label}, {label}" if label else self.label,
            kind=kind or self.kind,
            settings={**self.settings, **settings},
        )

    def python(self) -> Path:
        return python_with(self.adapter, self.requirements, self.min_python)


STOCK = Contender("stock", "stock")
#: A second stock process. Its distance from 1 is the noise of the run.
CONTROL = STOCK.but("again")
FLOOR = Contender("floor", "floor")
OURS = Contender("safeguards", "safeguards")
OUTBOX = Contender(
    "django-celery-outbox",
    "outbox",
    ("django_celery_outbox",),
    {
        "CELERY_OUTBOX_APP": "tests.project.celery.app",
        "MONITORING_METRICS_ENABLED": False,  # Or it would send to StatsD for each task.
        "RELAY_BATCH_SIZE": 100,  # Its default.
    },
    ("django-celery-outbox==0.4.3", "sentry-sdk<3"),
    needs_relay=True,
    app_class="django_celery_outbox.OutboxCelery",
)
TUNED_OUTBOX = OUTBOX.but("tuned", RELAY_BATCH_SIZE=1000, CONN_MAX_AGE=None)
JAIMINHO = Contender(
    "django-jaiminho",
    "jaiminho",
    ("jaiminho",),
    {"JAIMINHO_CONFIG": {"PERSIST_ALL_EVENTS": True, "DELETE_AFTER_SEND": True}},
    ("django-jaiminho==2.2.1",),
)

PROCRASTINATE = Contender(
    "procrastinate",
    "procrastinate",
    ("procrastinate.contrib.django",),
    {
        "PROCRASTINATE_IMPORT_PATHS": [f"{ADAPTERS}.procrastinate"],
        "RETRY_STALLED_CRON": "*/10 * * * *",  # Its manual's.
    },
    ("procrastinate[django]==3.12.0",),
    worker=("django", "procrastinate", "worker"),
)
OX = Contender(
    "django-ox",
    "ox",
    ("django_ox",),
    # Without persistent connections, which its manual advises, it connects for each task.
    {"TASKS": {"default": {"BACKEND": "django_ox.backend.OxBackend"}}, "CONN_MAX_AGE": 600},
    ("django-ox[backport]==1.9.1",),
    worker=("django", "ox_worker", "--verbosity=0"),  # Or it logs each task.
)
RELIER = Contender(
    "Relier",
    "relier",
    requirements=("relier==0.1.7",),
    worker=(
        *("celery", "--app=relier.tasks.app", "worker", f"--include={ADAPTERS}.relier"),
        "--queues=high_priority,default,low_priority,re-queue",
    ),
    companion=("rl", "run-resurrector", "--loglevel=warning"),
    env={
        "RELIER_REDIS_URL": "{broker_url}",
        "RELIER_LOG_LEVEL": "WARNING",
        "RELIER_OTEL_ENABLED": "false",
    },
    append_only=True,
)
