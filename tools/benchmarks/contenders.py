"""Who is measured, and how each is set up."""

import subprocess
import sys
import sysconfig
import venv
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tests.support.environment import ROOT

OUTPUT = ROOT / "build" / "benchmarks"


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
        return _environment(self.adapter, self.requirements) if self.requirements else _PYTHON


_PYTHON = Path(sys.executable)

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


def _environment(name: str, requirements: tuple[str, ...]) -> Path:
    """A virtual environment that falls back on ours, so Celery, Django and drivers are the same."""
    directory = OUTPUT / "environments" / name
    python, record = directory / "bin" / "python", directory / "installed.txt"
    shared = sysconfig.get_path("purelib")
    wanted = "\n".join([sys.version, shared, *requirements])
    if not record.exists() or record.read_text() != wanted:
        print(f"Installing {' '.join(requirements)} into {directory}", file=sys.stderr)
        venv.create(directory, clear=True, symlinks=True)
        (next(directory.glob("lib/*/site-packages")) / "shared.pth").write_text(shared)
        options = ["--quiet", "--disable-pip-version-check", "--no-warn-conflicts"]
        subprocess.run([python, "-m", "pip", "install", *options, *requirements], check=True)
        record.write_text(wanted)
    return python
